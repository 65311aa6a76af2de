"""vLLM's AsyncLLM for Whisper."""

from vllm.sampling_params import RequestOutputKind

from tokenwire_server.chat.job import Job, Step
from tokenwire_server.checkpoint.speech import Speech
from tokenwire_server.engines.base import Vector
from tokenwire_server.engines.vllm.conversions import (
    failure_of,
    sampling_params,
    step_of,
    translate_error,
)
from tokenwire_server.engines.vllm.core import Launch, VllmCore
from tokenwire_server.startup import StartupError


class VllmTranscriber(VllmCore):
    def __init__(self, launch: Launch, speech: Speech) -> None:
        if launch.config.lora_config:
            raise StartupError("Adapters are served only for a model that generates.")
        super().__init__(launch)
        self.speech = speech

    async def transcribe(self, job: Job, samples: Vector) -> Step:
        audio = {"audio": (samples, self.speech.rate)}
        prompt = {
            "encoder_prompt": {"prompt_token_ids": [0], "multi_modal_data": audio},
            "decoder_prompt": {"prompt_token_ids": list(job.prompt.ids)},
        }
        params, request_id = sampling_params(job.sampling), self._new_request_id()
        params.output_kind = RequestOutputKind.FINAL_ONLY
        try:
            (rendered,) = await self._llm.renderer.render_cmpl_async([prompt])
            collector = await self._llm.add_request(
                request_id,
                rendered,
                params,
                priority=job.priority,
                data_parallel_rank=job.routing.rank,
            )
            output = await collector.get()
        except BaseException as error:
            self._abort(request_id)
            raise translate_error(error) if isinstance(error, Exception) else error from None
        if failure := failure_of(output.outputs[0].finish_reason):
            raise failure
        return step_of(job, output)
