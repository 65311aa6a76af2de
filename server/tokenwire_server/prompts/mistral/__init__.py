"""Encodes conversations with mistral-common."""
