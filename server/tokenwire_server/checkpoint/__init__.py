"""Finds a model's files, decides their format, and reads what they say about the model."""

from tokenwire_server.checkpoint.files import read_json, read_text
from tokenwire_server.checkpoint.formats import CheckpointFormat, mistral_tokenizer_file
from tokenwire_server.checkpoint.resolve import Checkpoint, resolve, resolve_tokenizer
from tokenwire_server.checkpoint.templates import chat_templates

__all__ = [
    "Checkpoint",
    "CheckpointFormat",
    "chat_templates",
    "mistral_tokenizer_file",
    "read_json",
    "read_text",
    "resolve",
    "resolve_tokenizer",
]
