"""Chooses what processes a model's images, and checks that it works before anyone relies on it."""

from io import BytesIO

from tokenwire.errors import InvalidRequestError
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Image, Message, Part, TextPart
from tokenwire_server.checkpoint import Checkpoint, CheckpointFormat
from tokenwire_server.engines.base import Generator
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.images.placing import ImagePlacer
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.startup import one_line
from tokenwire_server.tokenizers.base import Tokenizer


class NoImagesError(Exception):
    """The model is served all the same, with text alone. The message says why."""


def load_placer(
    settings: ServeSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    renderer: Renderer | None,
    engine: Generator | None,
) -> ImagePlacer:
    if settings.text_only:
        raise NoImagesError("the server runs with --text-only")
    provided = engine.image_processor if engine else None
    encoder = getattr(tokenizer, "image_encoder", None)
    is_lone_tokenizer = encoder and not checkpoint.config
    if not (checkpoint.has_vision or provided or is_lone_tokenizer):
        raise NoImagesError("the model reads only text")
    if engine and not provided:
        unloaded = f"the {engine.name} engine was started without a vision tower"
        raise NoImagesError(engine.missing.get(Capability.IMAGES, unloaded))
    if not renderer or not renderer.placeholder:
        raise NoImagesError(
            "the way in which chats are rendered has no control token for an image; the operator "
            "can give a template that has one with --chat-template, without --use-vllm-tokenizer"
        )
    processor: ImageProcessor
    if checkpoint.format is CheckpointFormat.MISTRAL:
        from tokenwire_server.images.mistral import MistralProcessor

        if not encoder:
            raise NoImagesError("the tokenizer does not say how images become tokens")
        processor = MistralProcessor(encoder, provided)
    else:
        processor = provided or transformers_processor(checkpoint, tokenizer, keeps_features=False)
    ids = renderer.placeholder.ids
    _check(ImagePlacer(processor, tokenizer, ids, 0), processor, renderer)
    return ImagePlacer(processor, tokenizer, ids, settings.image_cache_mib << 20)


def transformers_processor(
    checkpoint: Checkpoint, tokenizer: Tokenizer, *, keeps_features: bool
) -> ImageProcessor:
    from tokenwire_server.images.transformers import TransformersProcessor

    try:
        return TransformersProcessor(checkpoint.folder, tokenizer, keeps_features)
    except Exception as error:  # Most often transformers, or torchvision, is not installed.
        raise NoImagesError(f"its image processor does not load: {one_line(error)}") from None


def _check(placer: ImagePlacer, processor: ImageProcessor, renderer: Renderer) -> None:
    """Images that are processed one by one must give the ids of the prompt processed whole."""
    import PIL.Image

    sizes = [(256, 64), (60, 250)][: processor.max_images]
    pictures = [PIL.Image.new("RGB", size, "teal") for size in sizes]
    parts: list[Part] = [TextPart("Look:\n")]
    for picture in pictures:
        picture.save(file := BytesIO(), "PNG")
        parts += [Image(file.getvalue()), TextPart("\nand so on.")]
    try:
        prompt = renderer.render(Conversation([Message("user", parts)]))
        agrees = placer.place(prompt, None).ids == processor.process(prompt.ids, pictures).ids
    except Exception as error:
        problem = error.problem if isinstance(error, InvalidRequestError) else one_line(error)
        raise NoImagesError(f"a trial image failed: {problem}") from None
    if not agrees:
        raise NoImagesError("the model's processor gives an image other ids in another place")
