"""Ids in, ids out: one contract (`base`), on vLLM and on plain torch."""
