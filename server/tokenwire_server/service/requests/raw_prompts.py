"""The prompts of a completion, from its texts or ids."""

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1 import completion_pb2
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids
from tokenwire_server.prompts import overflow
from tokenwire_server.prompts.raw.infilling import infilling_ids, obstacle
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.images import ImagePart, image_of
from tokenwire_server.service.requests.texts import EncodeOptions, blamed_on
from tokenwire_server.service.requests.truncation import length_to_fit, prompt_limit, truncated
from tokenwire_server.tokenizers import slicing

_NOT_WITH_SUFFIX = ("echo", "add_special_tokens", "parse_special_tokens", "truncate_prompt_tokens")


class RawPrompts:
    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
        if request.HasField("suffix"):
            if model.engine:  # Without one the prompt is only rendered, which needs no more.
                model.require(Capability.FILL_IN_THE_MIDDLE, "suffix")
            elif why := obstacle(model.tokenizer):
                raise UnsupportedError(f"is not supported: {why}", field="suffix")
            given = {field.name for field, _ in request.ListFields()}
            for name in filter(given.__contains__, _NOT_WITH_SUFFIX):
                raise InvalidRequestError("cannot be set together with suffix", field=name)
        self._model = model
        self._request = request

    def make(self, given: completion_pb2.Prompt, field: str) -> tuple[Prompt, bool]:
        """Also says whether it was cut.

        A text then keeps what the tokenizer put around it. A caller's own ids are only sliced.
        """
        request, tokenizer = self._request, self._model.tokenizer
        whole = Prompt(self._ids(given, field))
        if given.images:
            whole = self._with_images(whole, given, f"{field}.images")
        limit = prompt_limit(request, self._model.context_length)
        is_text = not given.token_ids
        is_wrapped = limit and is_text and EncodeOptions.of(request, tokenizer).add_special
        before, after = tokenizer.wrapping if is_wrapped else ([], [])
        prompt = truncated(whole, limit, len(before), len(after))
        return prompt, len(prompt.ids) < len(whole.ids)

    def _ids(self, prompt: completion_pb2.Prompt, field: str) -> list[int]:
        request, tokenizer = self._request, self._model.tokenizer
        context_length = length_to_fit(request, self._model.context_length)
        if request.HasField("suffix"):
            if prompt.token_ids:
                raise InvalidRequestError("must be a text if there is a suffix", field=field)
            with blamed_on(f"{field}.text"):
                for text in (prompt.text, request.suffix):
                    overflow.check_fits(tokenizer, text, context_length)
                return infilling_ids(tokenizer, prompt.text, request.suffix)
        if not prompt.token_ids:
            with blamed_on(f"{field}.text"):
                options = EncodeOptions.of(request, tokenizer)
                overflow.check_fits(tokenizer, prompt.text, context_length)
                parts = slicing.encode(tokenizer, prompt.text, **options._asdict())
                return slicing.joined(ids for ids, _ in parts)
        if prompt.text:
            raise InvalidRequestError("must have text or token_ids, not both", field=field)
        with blamed_on(field):
            overflow.check_count(len(prompt.token_ids), context_length)
        check_count(prompt.token_ids, f"{field}.token_ids", LIMITS.max_values)
        ids = list(prompt.token_ids)
        check_ids(ids, f"{field}.token_ids", self._model.id_limit)
        return ids

    def _with_images(self, prompt: Prompt, given: completion_pb2.Prompt, field: str) -> Prompt:
        model, images = self._model, []
        model.require(Capability.IMAGES, field)
        check_count(given.images, field, model.description.limits.max_images)
        for index, part in enumerate(given.images):
            if not part.HasField("image"):
                raise InvalidRequestError("must have a file in image", field=f"{field}[{index}]")
            place = ImagePart(part, 0, index)
            images.append(image_of(place, f"{field}[{index}]", self._request.cache_salt))
        assert model.images
        try:
            return model.images.locate(prompt.ids, images)
        except InvalidRequestError as error:
            error.field = error.field.replace("messages[0].parts", field)
            raise
