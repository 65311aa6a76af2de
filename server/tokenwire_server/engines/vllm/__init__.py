"""vLLM as an engine. Start at `setup`, which like `arguments` can be imported without vLLM."""
