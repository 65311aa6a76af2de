"""What vLLM's CPU workers need added before 0.35. They load this by `EXTENSION`."""

from typing import Any

EXTENSION = f"{__name__}.HeadRepacker"


class HeadRepacker:
    model_runner: Any

    def repack_heads(self) -> None:
        """The CPU kernels multiply with a packed copy, and a reload makes none of a tied layer."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for layer in self.model_runner.get_model().modules():
            if isinstance(layer, ParallelLMHead) and hasattr(layer, "cpu_linear"):
                layer.quant_method.process_weights_after_loading(layer)
