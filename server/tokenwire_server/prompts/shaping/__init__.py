"""Puts a conversation into the shapes that a format can show."""
