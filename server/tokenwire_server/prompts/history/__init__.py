"""Rearranges a history, where it must, so that a format shows all of it and shows it rightly."""
