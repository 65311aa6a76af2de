"""The routes with which trainers and operators control `vllm serve`."""
