"""Finds and checks the images of a request, without decoding them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenwire.errors import InvalidRequestError, TooLargeError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire.v1.tokenizer_pb2 import DetokenizeChatRequest, TokenizeChatRequest
from tokenwire.wire.images import data_of, is_data_url
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Image
from tokenwire_server.intake.json_text import load_json_object
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.service.model import ServedModel

ConversationRequest = ChatRequest | TokenizeChatRequest | DetokenizeChatRequest
_DETAILS = ("auto", "low", "high", "original")
_FEW = 512  # So many messages and parts are looked through in well under a millisecond.


class ImagePart(NamedTuple):
    content: ContentPart
    message_index: int
    part_index: int

    @property
    def field(self) -> str:
        return f"messages[{self.message_index}].parts[{self.part_index}]"


def has_few_parts(request: ConversationRequest) -> bool:
    messages = request.messages
    return len(messages) <= _FEW and sum(len(message.parts) for message in messages) <= _FEW


def image_parts(model: ServedModel, request: ConversationRequest) -> list[ImagePart]:
    """Refuses too many, and any that the model cannot be shown, before one is fetched."""
    limit, found = model.description.limits.max_images, list[ImagePart]()
    for index, message in enumerate(request.messages):
        for position, part in enumerate(message.parts):
            if part.HasField("image") or part.HasField("image_url"):
                found.append(ImagePart(part, index, position))
                _check_role(model, message.role, found[-1].field)
                if len(found) > limit:
                    raise InvalidRequestError(
                        f"is image {len(found)} of the request, and the limit is {limit}",
                        field=found[-1].field,
                        numbers={"limit": limit},
                    )
    return found


def read_image(model: ServedModel, role: str, part: ImagePart, cache_salt: str) -> Image:
    """Any URL but a data URL has been fetched by now, and replaced with its file."""
    content, field = part.content, part.field
    if not content.WhichOneof("kind"):
        raise UnsupportedError("only text and image parts are supported", field=field)
    _check_role(model, role, field)
    return image_of(part, field, cache_salt)


def image_of(part: ImagePart, field: str, cache_salt: str) -> Image:
    content = part.content
    url = content.image_url
    data = data_of(url, field) if is_data_url(url) else content.image
    check_size(len(data), field)
    if content.detail not in ("", *_DETAILS):
        problem = f"must be one of {', '.join(_DETAILS)}, not {content.detail[:40]!r}"
        raise InvalidRequestError(problem, field=f"{field}.detail")
    is_low, options = content.detail == "low", None
    if content.processor_options:
        options = load_json_object(content.processor_options, f"{field}.processor_options")
    key = image_key(data, is_low, options, cache_salt)
    return Image(data, key, part.message_index, part.part_index, is_low, options)


def image_key(
    data: bytes, is_low_detail: bool, options: Mapping[str, Any] | None, cache_salt: str
) -> str:
    """One file at two sizes has two keys, since the model sees other pixels."""
    digest = hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest())
    digest.update(data)
    if is_low_detail or options:
        sized = json.dumps([digest.hexdigest(), is_low_detail, options], sort_keys=True)
        digest = hashlib.sha256(sized.encode())
    return digest.hexdigest()


def check_size(size: int, field: str) -> None:
    if size > (limit := LIMITS.max_image_bytes):
        problem = f"has {size} bytes or more, and the limit for an image is {limit}"
        raise TooLargeError(problem, field=field, numbers={"value": size, "limit": limit})


def _check_role(model: ServedModel, role: str, field: str) -> None:
    model.require(Capability.IMAGES, field)
    assert model.renderer
    assert model.renderer.placeholder
    if role not in (roles := model.renderer.placeholder.roles):
        allowed = " and ".join(sorted(roles, reverse=True))
        raise UnsupportedError(
            f"this model is shown images only in {allowed} messages", field=field
        )
