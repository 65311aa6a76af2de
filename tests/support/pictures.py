"""Small pictures, as files and as content parts."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

from tests.support import files


def noise(width=90, height=40, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), "uint8"))


def saved(picture, format="PNG", **options):
    picture.save(file := BytesIO(), format, **options)
    return file.getvalue()


def png(width=90, height=40, seed=0):
    return saved(noise(width, height, seed))


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def seeing_tokenizer():
    """A tokenizer that takes images from users and tools. Each token covers 28 by 28 pixels."""
    return files.tekken_file(15, with_images=True)
