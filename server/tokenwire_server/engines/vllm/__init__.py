"""vLLM as an engine. Start at `setup`, which like `launch` can be imported without vLLM."""
