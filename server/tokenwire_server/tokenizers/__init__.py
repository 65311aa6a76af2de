"""Text to ids and back: one contract (`base`), a registry, and what works on any backend."""
