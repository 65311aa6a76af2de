"""Renders only the new turn of a long conversation that was seen before."""
