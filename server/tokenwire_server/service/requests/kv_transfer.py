"""A call's part in a split prefill and decode: the `kv_transfer_params` that go in and come out."""

import hashlib
import json
import logging
from array import array
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Routing
from tokenwire_server.intake.json_text import load_json_object
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.images import image_key
from tokenwire_server.service.tasks import GenerateTask

log = logging.getLogger(__name__)

_FIELD = "kv_transfer_params"
_PROMPT = "tokenwire_prompt"  # Routers pass the object on whole, so it can carry a key of ours.
_LONGEST = 8 << 20  # Characters. It lists a prompt's blocks, and maybe its ids.


class KvTransfer:
    def __init__(self, model: ServedModel, text: str, request_id: str) -> None:
        """The object names a host for the engine to dial, so it needs a connector."""
        model.require(Capability.KV_TRANSFER, _FIELD)
        if len(text) > _LONGEST:
            problem = f"has {len(text)} characters, and the limit is {_LONGEST}"
            raise InvalidRequestError(problem, field=_FIELD)
        self._engine = model.task_offering(Capability.KV_TRANSFER, GenerateTask).engine
        self.routing = Routing(request_id=request_id)
        self._params = load_json_object(text, _FIELD)
        self._prefilled_digest = self._params.pop(_PROMPT, None)
        self._prefilled_ids = self._params.pop("prompt_token_ids", None)
        if self._params.get("do_remote_prefill"):
            for key in self._engine.keys_of_a_decode:
                if not self._params.get(key):
                    problem = "is required in a decode; pass on the prefill's object whole"
                    raise InvalidRequestError(problem, field=f"{_FIELD}.{key}")
        self._digest = ""
        self.is_with_engine = False

    def prepare(self, job: Job, is_first: bool) -> None:
        """One cache can be fetched only once, so only the call's first job takes part."""
        is_decode = self._params.get("do_remote_prefill")
        if self._params.get("do_remote_decode") and not is_decode:
            # The blocks are kept only if the job ends in the engine, and not at a stop string.
            job.sampling.max_tokens, job.sampling.min_tokens = 1, 0
        if not is_first:
            return
        self._digest = _digest_of(job)
        is_same = self._prefilled_digest in (None, self._digest)
        if is_decode and not (is_same and self._prefilled_ids in (None, list(job.prompt.ids))):
            log.warning(
                "The prefill server had another prompt, so this one is computed here",
                extra={"fields": {"request_id": self.routing.request_id}},
            )
        else:
            job.kv_transfer = self._params

    def answer(self, from_engine: dict[str, Any]) -> str:
        return json.dumps(from_engine | {_PROMPT: self._digest})

    def decline_if_unused(self) -> None:
        """Otherwise the prefill server would keep its blocks until their lease ends."""
        if self._params.get("do_remote_prefill") and not self.is_with_engine:
            self._engine.decline_transfer(self._params, self.routing)


def _digest_of(job: Job) -> str:
    """Two servers can render a chat differently, as when its template prints the time.

    The salt is left out. It changes no value in the cache, and depends on the keys that a server
    has had since it started.
    """
    images = [
        image_key(image.data, image.is_low_detail, image.processor_options, cache_salt="")
        for image in (span.image for span in job.prompt.spans)
    ]
    more = json.dumps([job.adapter and job.adapter.name, images])
    return hashlib.sha256(array("I", job.prompt.ids).tobytes() + more.encode()).hexdigest()[:32]
