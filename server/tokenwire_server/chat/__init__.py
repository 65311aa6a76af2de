"""The types that the layers pass to each other. They import nothing else of ours."""
