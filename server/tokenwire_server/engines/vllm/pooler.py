"""vLLM's AsyncLLM for a model that embeds, reranks or classifies."""

from dataclasses import replace
from typing import Any

from vllm.inputs import tokens_input
from vllm.pooling_params import PoolingParams

from tokenwire.errors import InternalError, UnavailableError
from tokenwire_server.chat.job import PoolingJob
from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.checkpoint.pooling import Pooling, read_pooling, shortening, usable_positions
from tokenwire_server.checkpoint.rerankers import NEEDS_TEMPLATE, PairPrompt
from tokenwire_server.engines.base import Vector
from tokenwire_server.engines.vllm.conversions import translate_error
from tokenwire_server.engines.vllm.core import Launch, VllmCore
from tokenwire_server.startup import StartupError

_MODES = {"MEAN": "mean", "CLS": "cls", "LAST": "lasttoken"}


class _UncopiedParams(PoolingParams):  # type: ignore[misc]
    """Made for one job, so vLLM needs no deep copy of them."""

    def clone(self) -> "_UncopiedParams":
        return self


class VllmPooler(VllmCore):
    def __init__(
        self,
        launch: Launch,
        checkpoint: Checkpoint,
        pair_prompt: PairPrompt | None,
        is_length_given: bool,
    ) -> None:
        """`is_length_given`: the operator's --max-model-len replaces the checkpoint's limit."""
        from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

        if launch.config.lora_config:
            raise StartupError("Adapters are served only for a model that generates.")
        self.pooling = pooling = _agreed_pooling(launch, read_pooling(checkpoint, pair_prompt))
        super().__init__(launch)
        if pooling.max_length and not is_length_given:
            self.context_length = min(self.context_length, pooling.max_length)
        if (usable := usable_positions(checkpoint)) and usable != checkpoint.context_length:
            self.context_length = min(self.context_length, usable)  # More would kill vLLM.
        model = launch.config.model_config
        self._task = "embed" if pooling.task == "embed" else "classify"
        self.dimensions: int = len(pooling.labels) or 1
        if pooling.task == "embed":
            self.dimensions = model.pooler_config.dimensions or model.embedding_size
        # 0.32 takes where the second token type starts, and 0.35 also where it ends.
        self._takes_type_range = isinstance(compress_token_type_ids([0, 1]), tuple)

    async def pool(self, job: PoolingJob) -> Vector:
        params = _UncopiedParams(task=self._task, use_activation=False)
        if (start := job.second_type_from) is not None:
            types = (start, len(job.ids)) if self._takes_type_range else start
            params.extra_kwargs = {"compressed_token_type_ids": types}
        request_id = self._new_request_id()
        prompt = tokens_input(job.ids, cache_salt=job.cache_salt or None)
        try:
            collector = await self._llm.add_request(
                request_id,
                prompt,
                params,
                priority=job.priority,
                data_parallel_rank=job.routing.rank,
            )
            output = await collector.get()
        except BaseException as error:
            self._abort(request_id)
            raise translate_error(error) if isinstance(error, Exception) else error from None
        vector: Vector = output.outputs.data.float().numpy().reshape(-1)
        if not vector.size:
            raise UnavailableError("the engine aborted the request")
        if vector.size != self.dimensions:
            raise InternalError(f"vLLM gave {vector.size} values, not {self.dimensions}")
        return vector


def _agreed_pooling(launch: Launch, stated: Pooling | None) -> Pooling:
    """What vLLM will do, which must be what the checkpoint states unless a flag overrides it."""
    model, is_overridden = launch.config.model_config, launch.arguments.pooler_config is not None
    pooler_config: Any = model.pooler_config
    if model.score_type == "cross-encoder":
        if not stated or stated.task == "embed":
            raise StartupError(NEEDS_TEMPLATE)
        pooling = stated
    else:
        mode = _MODES[pooler_config.seq_pooling_type]
        if stated and stated.mode != mode and not is_overridden:
            raise StartupError(
                f"The model pools by {stated.mode}, and vLLM would by {mode}. Use --engine torch."
            )
        if not stated and model.score_type != "bi-encoder":
            raise StartupError(f"The model is a {model.score_type} one, which is not served.")
        pooling = stated or Pooling(task="embed", normalized=True)
        pooling = replace(pooling, mode=mode, **shortening(model.hf_config.to_dict()))
    if is_overridden and pooler_config.use_activation is not None:
        pooling = replace(pooling, normalized=pooler_config.use_activation)
    return pooling
