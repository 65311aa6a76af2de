"""A small engine over a transformers model, for machines where vLLM cannot run."""

from tokenwire_server.engines.torch.engine import TorchEngine
from tokenwire_server.engines.torch.loading import load_model
from tokenwire_server.engines.torch.pooler import TorchPooler
from tokenwire_server.engines.torch.transcriber import TorchTranscriber

__all__ = ["TorchEngine", "TorchPooler", "TorchTranscriber", "load_model"]
