"""Changing the weights of a running vLLM: adapters, updates from a folder, and transfers."""
