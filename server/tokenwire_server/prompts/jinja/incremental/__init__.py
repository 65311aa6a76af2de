"""Renders only the new messages of a long conversation that was seen before.

`renderer.IncrementalRenderer` is the only name that the rest of the server uses.
"""
