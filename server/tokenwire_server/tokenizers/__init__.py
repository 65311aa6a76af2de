"""Text to ids and back: one contract (`base`), a registry, and one file for each backend."""
