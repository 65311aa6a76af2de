"""The one place that changes objects of vLLM's. docs/performance.md has what each change saves.

Each is made only on a release that it is known to fit. On any other, vLLM runs as it is.
"""

import inspect
import logging
from array import array
from functools import cache
from importlib import import_module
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
_EXPECTED_PARAMETERS = ["self", "new_token_ids", "pooling_output", "finish_reason"]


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


def can_bypass_collector(config: Any) -> bool:
    """Whether `bypass_collector` is safe. If not, every output takes vLLM's slower path."""
    if config.scheduler_config.stream_interval > 1:  # The operator wants vLLM to gather tokens.
        return False
    if is_supported_release():
        from vllm.v1.engine.output_processor import RequestState

        method = getattr(RequestState, "make_request_output", None)
        if method and list(inspect.signature(method).parameters)[:4] == _EXPECTED_PARAMETERS:
            return True
    log.warning(
        "Streaming costs more CPU on vLLM %s, whose outputs are new to us", vllm.__version__
    )
    return False


def bypass_collector(llm: Any, request_id: str, outbox: Outbox) -> None:
    """Sends a request's ids straight to the outbox. Its last output still goes to the collector.

    For each token, vLLM would build two output objects and wake a task to read them.
    """
    state = llm.output_processor.request_states.get(request_id)

    def make_output(
        new_token_ids: Any, pooling_output: Any, finish_reason: Any, *rest: Any, **named: Any
    ) -> Any:
        if finish_reason is not None:
            del state.make_request_output
            return state.make_request_output(
                new_token_ids, pooling_output, finish_reason, *rest, **named
            )
        if new_token_ids:
            outbox.put(Step(new_token_ids))
        return None

    if state:
        state.make_request_output = make_output
