"""Files as people really have them give the picture that a viewer shows."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

from tests.support.pictures import noise, png, saved
from tokenwire import InvalidRequestError, TooLargeError
from tokenwire.wire.images import image_part
from tokenwire_server.chat.conversation import Image
from tokenwire_server.images.decoding import decoded

PIXELS = np.asarray(noise())
GREY = PIXELS[:, :, 0]
FLAT = Pillow.new("RGB", (90, 40), (200, 30, 90))
# How a camera stores an upright scene under each value of EXIF's Orientation.
STORED = {
    2: np.fliplr(PIXELS),
    3: np.rot90(PIXELS, 2),
    4: np.flipud(PIXELS),
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: np.rot90(PIXELS, 2).transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


def pixels(data):
    with decoded(Image(data)) as picture:
        assert picture.mode == "RGB"
        return np.asarray(picture).astype(int)


def oriented(stored, orientation, format="PNG", **options):
    exif = Pillow.Exif()
    exif[0x0112] = orientation
    return saved(Pillow.fromarray(stored), format, exif=exif, **options)


def claiming(width, height):
    """A PNG whose header states a size for which it has no data."""
    data, header = png(), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_exif_turns_a_picture_upright(orientation, format):
    assert (
        pixels(oriented(STORED[orientation], orientation, format, lossless=True)) == PIXELS
    ).all()


def test_mistyped_exif_spoils_no_picture():
    # The orientation is 6, and the resolution, which should be a fraction, is the text "72".
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    mistyped = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4)
    for stored, exif in ((STORED[6], mistyped), (PIXELS, b"Exif\0\0junk")):
        data = saved(Pillow.fromarray(stored), exif=exif)
        for sent in (data, image_part(Pillow.open(BytesIO(data)), "image").image):
            assert (pixels(sent) == PIXELS).all()


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def with_chunk(data, extra, is_late=False):
    """The chunk goes straight after the header, or straight before the end."""
    place = -12 if is_late else 33
    return data[:place] + extra + data[place:]


def packed_xmp(text):
    return chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(text))


BAD_CHUNKS = {
    "large profile": chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(2 << 20))),
    "large xmp": packed_xmp(b" " * 6_000_000),
    "large comment": chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
    "wrong checksum": chunk(b"tEXt", b"Title\0Tide", checksum=1),
    "wrong checksum in a private chunk": chunk(b"prVt", b"x", checksum=1),
    "unknown compression": chunk(b"zTXt", b"XML:com.adobe.xmp\0\7junk"),
    "short resolution": chunk(b"pHYs", b"\0"),
    "short gamma": chunk(b"gAMA", b""),
    "short animation header": chunk(b"acTL", b"\0"),
    "text named like a setting": chunk(b"tEXt", b"interlace\0yes"),
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("name", BAD_CHUNKS)
def test_bad_metadata_spoils_no_png(name, is_late):
    turned = with_chunk(oriented(STORED[6], 6), BAD_CHUNKS[name], is_late)
    assert (pixels(turned) == PIXELS).all()
    clear = saved(Pillow.new("P", (4, 4)), transparency=0)
    assert (pixels(with_chunk(clear, BAD_CHUNKS[name], is_late)) == 255).all()
    with pytest.raises(InvalidRequestError, match="damaged"):
        pixels(with_chunk(png()[:2000] + png()[3000:], BAD_CHUNKS[name], is_late))


@pytest.mark.parametrize(
    ("marker", "content"),
    [
        (0xE0, b"JFIF\0"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xED, b"Photoshop 3.0\08BIM\4\4"),
        (0xEE, b"Adobe"),
    ],
)
def test_bad_metadata_spoils_no_jpeg(marker, content):
    data = oriented(STORED[6], 6, "JPEG")
    segment = struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content
    expected = np.rot90(np.asarray(Pillow.open(BytesIO(data))), -1)
    assert (pixels(data[:2] + segment + data[2:]) == expected).all()


def test_an_orientation_is_found_wherever_editors_put_it():
    xmp, exif = b'<rdf:Description tiff:Orientation="6"/>', Pillow.Exif()
    exif[0x0112] = 6
    as_hex = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n".encode()
    stored = Pillow.fromarray(STORED[6])
    for extra in (
        packed_xmp(b" " * 1_600_000 + xmp),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0en\0\0" + xmp),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(as_hex)),
        chunk(b"eXIf", exif.tobytes()[6:], checksum=1),
    ):
        for is_late in (False, True):
            assert (pixels(with_chunk(saved(stored), extra, is_late)) == PIXELS).all()
    assert pixels(saved(stored, "JPEG", xmp=xmp)).shape == PIXELS.shape


def test_a_phones_jpeg_is_turned_too():
    assert pixels(oriented(STORED[6], 6, "JPEG")).shape == PIXELS.shape


@pytest.mark.parametrize(
    "data",
    [
        saved(FLAT, "JPEG", quality=95),
        saved(FLAT, "JPEG", quality=95, progressive=True),
        saved(FLAT.convert("CMYK"), "JPEG", quality=95),
        saved(FLAT, "MPO", quality=95, save_all=True, append_images=[noise()]),
        saved(FLAT, "WEBP", quality=95),
        saved(FLAT, "GIF", save_all=True, append_images=[noise()]),
        saved(FLAT.quantize()),
    ],
    ids=["jpeg", "progressive", "cmyk", "two pictures", "webp", "animation", "palette"],
)
def test_every_format_gives_the_same_colour(data):
    assert abs(pixels(data) - np.asarray(FLAT)).max() <= 3


@pytest.mark.parametrize("stored", [GREY, GREY.astype("uint16") * 257], ids=["8 bits", "16 bits"])
def test_grey_keeps_its_levels(stored):
    assert (pixels(saved(Pillow.fromarray(stored))) == GREY[:, :, None]).all()


@pytest.mark.parametrize(
    ("mode", "colour", "options", "shown"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("RGBA", (0, 0, 0, 128), {}, 127),
        ("LA", (0, 0), {}, 255),
        ("P", 0, {"transparency": 0}, 255),
        ("P", 0, {"transparency": 0, "format": "GIF"}, 255),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, 255),
        ("I;16", 700, {"transparency": 700}, 255),
    ],
)
def test_what_is_transparent_shows_white(mode, colour, options, shown):
    assert (pixels(saved(Pillow.new(mode, (4, 4), colour), **options)) == shown).all()


def test_a_pil_image_arrives_as_its_file_would():
    for data in (oriented(STORED[6], 6), saved(FLAT.convert("CMYK"), "JPEG")):
        sent = image_part(Pillow.open(BytesIO(data)), "image").image
        assert (pixels(sent) == pixels(data)).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 2_000_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(TooLargeError, match="134217728"):
        pixels(claiming(side, side))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is not a PNG"),
        (b"<svg/>", "is not a PNG"),
        (saved(FLAT, "TIFF"), "is not a PNG"),
        (png()[:2000], "damaged"),
        (saved(noise(), "JPEG")[:1500], "damaged"),
    ],
    ids=["empty", "svg", "tiff", "cut png", "cut jpeg"],
)
def test_a_broken_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        pixels(data)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 400), st.binary(max_size=4))
def test_no_damage_gives_another_kind_of_error(format, place, junk):
    data = oriented(STORED[6], 6, format)
    try:
        channels = pixels(data[:place] + junk + data[place + 2 :]).shape[2]
    except InvalidRequestError as error:
        channels = 3 if error.field == "messages[0].parts[0]" else None
    assert channels == 3
