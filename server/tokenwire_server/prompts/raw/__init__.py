"""Prompts that are not conversations."""
