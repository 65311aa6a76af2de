"""Learns a `Syntax` by comparing the turns that a chat template writes."""
