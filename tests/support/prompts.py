"""Prompts without a server."""

from tokenwire import _calls
from tokenwire_server.service.tokenizer import tokenize as tokenizing


def tokenize_chat(model, messages, **options):
    return tokenizing.tokenize_chat(model, _calls.tokenize_chat(messages, options).request)


def prompt_ids(model, messages, **options):
    return list(tokenize_chat(model, messages, **options).result.token_ids)


def spelled(model, ids):
    return b"".join(model.tokenizer.pieces[token_id] for token_id in ids).decode()
