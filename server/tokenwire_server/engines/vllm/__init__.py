"""vLLM as an engine. `arguments` can be imported without vLLM; the other modules need it."""
