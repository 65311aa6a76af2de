"""An image's file as the upright RGB picture that a viewer would show."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO

import PIL.Image
from PIL.Image import Image as Picture
from PIL.Image import Transpose

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire.wire.exif import orientation_of
from tokenwire_server.chat.conversation import Image
from tokenwire_server.images.base import MAX_PIXELS
from tokenwire_server.images.metadata import strip_metadata
from tokenwire_server.startup import one_line
from tokenwire_server.work import borrowed

PIL.Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Pillow's other readers are less tested on untrusted files, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# For each EXIF orientation. Pillow's own function also rewrites the other tags, and fails on the
# mistyped ones that some cameras write.
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_LOW_DETAIL = (512, 512)  # As in OpenAI's API.
_HUGE_PIXELS = 1 << 25
_BYTES_PER_PIXEL = 16  # The picture, its turned copy, and what a processor makes of it.
_MOST_RESERVED = 640 << 20  # So that a budget of 1 GiB refuses no picture within the limits.
_one_huge_at_a_time = threading.Lock()


@contextmanager
def decoded(image: Image) -> Iterator[Picture]:
    """A huge picture takes hundreds of megabytes, so only one is in use at a time."""
    picture = _open(image)
    pixels = picture.width * picture.height
    with (
        _one_huge_at_a_time if pixels > _HUGE_PIXELS else nullcontext(),
        borrowed(min(pixels * _BYTES_PER_PIXEL, _MOST_RESERVED)),
    ):
        with _blamed_on(image):
            picture.load()
            turn = _TURNS.get(orientation_of(picture))
            picture = _as_rgb(picture)
        picture = picture.copy() if turn is None else picture.transpose(turn)
        picture.info.clear()  # So that no processor turns it again.
        if image.is_low_detail:
            picture.thumbnail(_LOW_DETAIL)
        yield picture


def _open(image: Image) -> Picture:
    """Reads only the header."""
    data, info = strip_metadata(image.data)
    with _blamed_on(image):
        picture = PIL.Image.open(BytesIO(data), formats=_FORMATS)
    picture.info.update(info.items())
    if (pixels := picture.width * picture.height) > MAX_PIXELS:
        raise TooLargeError(
            f"has {picture.width} by {picture.height} pixels, and the limit is {MAX_PIXELS} in all",
            field=image.field,
            numbers={"value": pixels, "limit": MAX_PIXELS},
        )
    return picture


@contextmanager
def _blamed_on(image: Image) -> Iterator[None]:
    try:
        yield
    except PIL.Image.DecompressionBombError:
        raise TooLargeError(
            f"has more than twice the limit of {MAX_PIXELS} pixels",
            field=image.field,
            numbers={"limit": MAX_PIXELS},
        ) from None
    except PIL.UnidentifiedImageError:
        problem = "is not a PNG, JPEG, WebP or GIF file, or its header is damaged"
        raise InvalidRequestError(problem, field=image.field) from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file.
        problem = f"is a damaged image file: {one_line(error)}"
        raise InvalidRequestError(problem, field=image.field) from None


def _as_rgb(picture: Picture) -> Picture:
    """What is transparent becomes white, as in vLLM and mistral-common."""
    if picture.mode.startswith("I"):  # Converting 16-bit grey would clip it, not scale it.
        clear = picture.info.get("transparency")
        levels = [255 if value == clear else value >> 8 for value in range(1 << 16)]
        picture = picture.convert("I").point(levels, "L")
        picture.info.clear()
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white, picture = PIL.Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    white.paste(picture, mask=picture)
    return white
