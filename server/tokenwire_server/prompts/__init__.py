"""A conversation to the ids of its prompt, through Jinja, mistral-common or vLLM."""
