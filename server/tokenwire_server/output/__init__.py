"""Ids to what the caller sees: text, reasoning and tool calls, and the grammars that shape them."""
