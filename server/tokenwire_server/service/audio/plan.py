"""A request to transcribe, checked and decoded: its clips, and the job for each."""

import math
from functools import cached_property

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.audio_pb2 import TranscribeRequest
from tokenwire_server.audio.clips import Clip
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Routing, Sampling
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake.limits import LIMITS, check_range
from tokenwire_server.intake.memory import costs
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.tasks import TranscribeTask
from tokenwire_server.work import charge

CLIPS_AT_ONCE = 32
_RULED_OUT = -100.0  # vLLM applies biases in one step, and its list of banned ids one by one.
_FOR_TIMESTAMPS = 3.0  # With it, phrases end where they do in transformers.
_MOST_CHARACTERS_IN_A_TOKEN = 32


class SpeechPlan:
    """Construction does only cheap checks. `prepare` does the rest, in a thread."""

    def __init__(self, model: ServedModel, request: TranscribeRequest) -> None:
        self.model, self.request = model, request
        self.engine = model.task_offering(Capability.TRANSCRIBE, TranscribeTask).engine
        self.speech = self.engine.speech
        if request.priority:
            model.require(Capability.PRIORITY, "priority")
        check_range(request.temperature, "temperature", 0, 2)
        if request.translate and "translate" not in self.speech.task_ids:
            raise UnsupportedError("this model knows only English", field="translate")
        self.language = self._checked_language()
        """Empty until it is detected."""
        self.routing, self.priority = Routing(), request.priority
        self.clips: list[Clip] = []
        """All of the recording but its silent pieces."""
        self.duration = 0.0
        self._context = self._context_ids()

    def prepare(self) -> None:
        from tokenwire_server.audio.decoding import decode  # It needs the audio extra.

        rate = self.speech.rate
        whole = Clip(decode(self.request.audio, rate, LIMITS.max_audio_seconds, "audio"), rate)
        self.duration = whole.seconds
        self.clips = [clip for clip in whole.pieces(self.speech.clip_seconds) if not clip.is_silent]
        charge(min(len(self.clips), CLIPS_AT_ONCE) * costs.CLIP)

    def detecting_job(self) -> Job:
        """Its one token is the language that is spoken."""
        languages = list(self.speech.language_ids.values())
        sampling = Sampling(max_tokens=1, temperature=0, allowed_ids=languages)
        return Job(Prompt([self.speech.start_id]), sampling, self.priority, routing=self.routing)

    def transcribing_job(self) -> Job:
        speech, request = self.speech, self.request
        ids = [*self._context, speech.start_id]
        if speech.language_ids:
            task = "translate" if request.translate else "transcribe"
            ids += [speech.language_ids[self.language], speech.task_ids[task]]
        # Left to choose its first timestamp, the model may skip what is said before it.
        ids.append(speech.untimed_id + request.timestamps)
        sampling = Sampling(
            max_tokens=self.engine.context_length - len(ids),
            min_tokens=1,
            stop_ids=frozenset([speech.end_id]),
            temperature=request.temperature,
            seed=request.seed if request.HasField("seed") and request.seed != -1 else None,
            logit_bias=self._biases,
            logprobs=0 if request.timestamps else None,
        )
        return Job(Prompt(ids), sampling, self.priority, routing=self.routing)

    @cached_property
    def _biases(self) -> dict[int, float]:
        """Whisper's own decoder takes a timestamp if all of them together beat the best word.

        No engine has that rule, and without it the model writes almost none. A bias stands in for
        it, on as many of the timestamps as an engine takes biases for.
        """
        untimed = self.speech.untimed_id
        biases = dict.fromkeys([*self.model.suppressed_ids, untimed], _RULED_OUT)
        if self.request.timestamps:
            times = range(untimed + 1, self.engine.vocab_size)
            stride = math.ceil(len(times) / max(LIMITS.max_token_rules - len(biases), 1))
            biases |= dict.fromkeys(times[::stride], _FOR_TIMESTAMPS)
        return biases

    def _checked_language(self) -> str:
        known, given = self.speech.language_ids or ["en"], self.request.language
        code = given[:40].replace("_", "-").partition("-")[0].lower()  # Browsers say "en-GB".
        if code and code not in known:
            problem = f"must be one of {', '.join(known)}, not {given[:40]!r}"
            raise InvalidRequestError(problem, field="language")
        return code if self.speech.language_ids else "en"

    def _context_ids(self) -> list[int]:
        """As in training, they may take half of the context. No text can spell a timestamp."""
        tokenizer, limit = self.model.tokenizer, self.engine.context_length // 2 - 1
        if not (text := self.request.prompt.strip()):
            return []
        if self.speech.context_id is None:
            raise UnsupportedError("this model has no token that marks one", field="prompt")
        segments = [f" {text[: (limit + 1) * _MOST_CHARACTERS_IN_A_TOKEN]}"]
        ids = tokenizer.encode_segments(segments, frozenset(tokenizer.added_tokens.values()))
        if len(ids) > limit:
            problem = f"has {len(ids)} tokens or more, and the limit is {limit}"
            raise InvalidRequestError(problem, field="prompt", numbers={"limit": limit})
        return [self.speech.context_id, *ids]
