"""Many tests here run on every real template, and most of their time goes into loading it."""

from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import pytest
from cachetools import LRUCache, cached

from tests.support import files
from tests.support.prompts import fewer_collections
from tokenwire_server.prompts.jinja import chat_template
from tokenwire_server.tokenizers.backends.huggingface import HuggingFaceTokenizer

__all__ = ["fewer_collections"]


def pytest_collection_modifyitems(items):
    """A template's tests run one after another, while `load` still has its model."""

    def template_of(item):
        name = getattr(item, "callspec", None) and item.callspec.params.get("name")
        return name if name in files.all_templates() else ""

    places = [n for n, item in enumerate(items) if Path(__file__).parent in item.path.parents]
    for place, item in zip(
        places, sorted((items[n] for n in places), key=template_of), strict=True
    ):
        items[place] = item


@pytest.fixture(scope="package", autouse=True)
def shared_between_loads():
    """Loads of one folder with other settings share its tokenizer and its compiled template."""
    load_tokenizer = cached(LRUCache(4), lambda source: source.path)(HuggingFaceTokenizer.load)
    with (
        patch.object(chat_template, "Template", lru_cache(4)(chat_template.Template)),
        patch.object(HuggingFaceTokenizer, "load", load_tokenizer),
    ):
        yield
