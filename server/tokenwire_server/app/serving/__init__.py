"""Runs a service and its listeners, and supervises and drains them. Start at `serve`."""
