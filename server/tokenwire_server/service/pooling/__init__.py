"""Embed and Rerank: from a request to the engine's jobs, and from its vectors to a response."""
