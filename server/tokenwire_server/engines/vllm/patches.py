"""The one place that changes objects of vLLM's. docs/performance.md has what each change saves.

Each is made only on a release that it is known to fit. On any other, vLLM runs as it is.
"""

import asyncio
import inspect
import logging
from array import array
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import vllm

from tokenwire_server.chat.job import Step
from tokenwire_server.engines.base import Outbox
from tokenwire_server.engines.vllm.releases import is_supported_release
from tokenwire_server.pacing import pacer

log = logging.getLogger(__name__)

_LONG_PROMPT = 1024  # For fewer ids, a second check costs next to nothing.
_LARGE_BATCH = 128
_TAKEN = SimpleNamespace(request_id=None)  # vLLM skips the output of a request that it lacks.


def remember_eos_id(llm: Any) -> None:
    """vLLM asks its tokenizer for the EOS id on every request, and transformers is slow to say."""
    ask = getattr(llm.renderer, "get_eos_token_id", None)
    if ask and is_supported_release():
        llm.renderer.get_eos_token_id = cache(ask)


def skip_id_check_of_long_prompts(llm: Any) -> None:
    """vLLM scans a prompt twice for ids out of range, which the service has already ruled out."""
    check = getattr(llm.renderer, "validate_token_ids", None)

    def check_if_short(ids: Any, *rest: Any, **named: Any) -> None:
        if check and len(ids) < _LONG_PROMPT:
            check(ids, *rest, **named)

    if check and is_supported_release():
        llm.renderer.validate_token_ids = check_if_short


def pack_prompts_faster() -> bool:
    """Lets a prompt be an array of 32-bit ids, which is sent uncopied. False if it cannot."""
    from vllm.v1.engine import core_client

    if not (hasattr(core_client, "_with_packed_prompt") and is_supported_release()):
        return False
    core_client._with_packed_prompt = _with_packed_prompt
    return True


def _with_packed_prompt(request: Any) -> Any:
    ids = request.prompt_token_ids
    if isinstance(ids, list):
        ids = array("I", ids)  # Python packs unsigned numbers in under half the time.
    if not isinstance(ids, array):
        return request
    return msgspec.structs.replace(request, prompt_token_ids=np.frombuffer(ids, np.int32))


def skip_grammar_check() -> None:
    """vLLM compiles each choice's grammar on the event loop, and a large one takes seconds.

    The service has already checked it, on a thread. If the engine's process still cannot compile
    it, only that request ends: with an error, or on 0.32 with an empty reply.
    """
    from vllm import sampling_params
    from vllm.v1.structured_output import backend_guidance

    if hasattr(backend_guidance, "validate_guidance_grammar") and is_supported_release():
        # Otherwise the first request with a grammar would import this, on the event loop.
        import_module("vllm.v1.structured_output.backend_outlines")
        backend_guidance.validate_guidance_grammar = lambda *_, **__: None
        # Only that check uses this. For a Mistral tokenizer, its first call builds a vocabulary.
        sampling_params._get_llg_tokenizer = lambda _: None


def put_new_calls_first(llm: Any) -> None:
    """Reading the steps of a large batch can fill the event loop, which then accepts few calls."""
    read = getattr(llm.engine_core, "get_output_async", None)

    async def read_when_calls_are_in() -> Any:
        assert read
        if llm.output_processor.get_num_unfinished_requests() >= _LARGE_BATCH:
            await pacer().give_way()
        return await read()

    if read and is_supported_release():
        llm.engine_core.get_output_async = read_when_calls_are_in


class Shortcut:
    """Sends the tokens in the middle of a reply straight to their outbox.

    For each, vLLM would run its detokenizer's and its scores' bookkeeping, build two output
    objects, and wake a task to read them. Its metrics still count every token.
    """

    def __init__(self, processor: Any, later_steps: asyncio.Queue[Any]) -> None:
        self.outboxes: dict[str, Outbox] = {}
        """By vLLM's id, for the requests that take the shortcut. A last output never does."""
        self._processor = processor
        self._later_steps = later_steps
        self._process_others = processor.process_outputs
        processor.process_outputs = self._process

    @classmethod
    def of(cls, llm: Any, config: Any) -> "Shortcut | None":
        """None if it is not safe. Every output then takes vLLM's slower path."""
        if config.scheduler_config.stream_interval > 1:  # The operator wants vLLM to gather tokens.
            return None
        processor = llm.output_processor
        count = getattr(processor, "_update_stats_from_output", None)
        steps = getattr(llm.engine_core, "outputs_queue", None)
        is_known = count and len(inspect.signature(count).parameters) == 4
        if is_supported_release() and is_known and isinstance(steps, asyncio.Queue):
            return cls(processor, steps)
        log.warning(
            "Streaming costs more CPU on vLLM %s, whose outputs are new to us", vllm.__version__
        )
        return None

    def _process(self, outputs: list[Any], timestamp: float, stats: Any, **named: Any) -> Any:
        outboxes, states = self.outboxes, self._processor.request_states
        count = self._processor._update_stats_from_output
        others = [_TAKEN] * len(outputs)  # vLLM finds an output's scores by its position.
        is_behind = not self._later_steps.empty()  # The steps then merge in their outboxes.
        for position, output in enumerate(outputs):
            outbox, state = outboxes.get(output.request_id), states.get(output.request_id)
            if outbox and state and output.finish_reason is None and output.new_token_ids:
                count(state, output, timestamp, stats)
                if is_behind:
                    outbox.put(Step(output.new_token_ids))
                else:
                    outbox.put_ids(output.new_token_ids)
            else:
                others[position] = output
        return self._process_others(others, timestamp, stats, **named)
