"""The streaming reader, which turns a reply in any `Syntax` into ordered events."""
