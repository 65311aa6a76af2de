"""Prompts without a server."""

import gc

import pytest

from tokenwire import _calls
from tokenwire_server.service.tokenizer import tokenize as tokenizing


@pytest.fixture(scope="package", autouse=True)
def fewer_collections():
    """Compiling a template makes many objects, and each collection would walk all the imports."""
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(10_000, 10, 2)
    yield
    gc.set_threshold(*usual)
    gc.unfreeze()


def tokenize_chat(model, messages, **options):
    return tokenizing.tokenize_chat(model, _calls.tokenize_chat(messages, options).request)


def prompt_ids(model, messages, **options):
    return list(tokenize_chat(model, messages, **options).result.token_ids)


def spelled(model, ids):
    return b"".join(model.tokenizer.pieces[token_id] for token_id in ids).decode()
