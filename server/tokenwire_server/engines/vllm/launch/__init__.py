"""What it takes to start vLLM: its arguments and its processes. Importable without vLLM."""
