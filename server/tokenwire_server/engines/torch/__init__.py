"""A small engine over a transformers model, for machines where vLLM cannot run."""

from tokenwire_server.engines.torch.engine import TorchEngine
from tokenwire_server.engines.torch.loading import load_model

__all__ = ["TorchEngine", "load_model"]
