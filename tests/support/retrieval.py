"""Small models that embed and rerank, and what sentence-transformers makes of some texts."""

import json
from functools import cache

from harness import hub
from tests.support.files import DATA

E5, MARCO = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million registered inhabitants.",
    " naïve cafe\u0301 北京 🦩\r\n\tx = 10 ",
    "",
    "New York is famous for its museums. " * 20,
    "The tide decides when the ferry leaves, and not the clock. " * 60,  # Too long for all three.
]


@cache
def folder_of(name):
    patterns = ["*.json", "model.safetensors"]
    return hub.snapshot(name, patterns, without=["onnx/*"])


def recorded(name):
    """For each of TEXTS, its vector or its score beside QUERY."""
    return json.loads((DATA / "retrieval.json").read_text())[name]
