"""Finds a backend by name or by the files at hand, and loads it."""

import logging
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from tokenwire_server.checkpoint import mistral_tokenizer_file
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource
from tokenwire_server.tokenizers.decoding import decode
from tokenwire_server.tokenizers.traits import Traits

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "tokenwire.tokenizers"
VLLM_BACKEND = "vllm"
# A backend is imported only if it is chosen, because each needs a library of its own.
BUILT_IN = {
    "huggingface": "huggingface:HuggingFaceTokenizer",
    "mistral": "mistral:MistralTokenizer",
    "sentencepiece": "sentencepiece_folder:SentencePieceFolder",
    "tiktoken": "tiktoken:TiktokenTokenizer",
    "byte": "byte:ByteTokenizer",
    "null": "null:NullTokenizer",
    VLLM_BACKEND: "vllm:VllmTokenizer",
}


def detect_backend(path: Path, prefer_mistral: bool) -> tuple[str, str]:
    """Returns the backend for a file or folder, and the reason."""
    names = sorted(e.name for e in path.iterdir() if e.is_file()) if path.is_dir() else [path.name]
    mistral = mistral_tokenizer_file(names)
    if prefer_mistral and (name := mistral or "tokenizer.model") in names:
        return "mistral", f"{name} is there"
    if "tokenizer.json" in names:
        return "huggingface", "tokenizer.json is there"
    if mistral:
        return "mistral", f"{mistral} is there and tokenizer.json is not"
    for name in names:
        if name.endswith(".tiktoken") or name == "tiktoken.model":
            return "tiktoken", f"{name} is there and tokenizer.json is not"
        if name.endswith(".model"):
            return "sentencepiece", f"{name} is there and tokenizer.json is not"
    if "vocab.txt" in names:
        return "huggingface", "vocab.txt is there and tokenizer.json is not"
    if path.is_file():
        return "huggingface", f"{path.name} is of no other known kind"
    raise StartupError(
        f"{path} has no tokenizer.json, tekken.json, vocab.txt, .model or .tiktoken file. Add one, "
        "let vLLM try with --use-vllm-tokenizer, or work with bare ids with "
        "--tokenizer-backend null."
    )


def traits_of(backend: str) -> Traits:
    return _find_backend(backend).traits


def load_tokenizer(backend: str, source: TokenizerSource) -> Tokenizer:
    kind = _find_backend(backend)
    if unknown := source.options.keys() - kind.option_names:
        takes = ", ".join(sorted(kind.option_names)) or "none"
        raise StartupError(
            f"The {backend} backend has no --tokenizer-option {min(unknown)}; it takes {takes}."
        )
    tokenizer = kind.load(source)
    _probe(tokenizer, backend)
    return tokenizer


def _find_backend(name: str) -> type[Tokenizer]:
    if name in BUILT_IN:
        point = EntryPoint(name, f"{__package__}.backends.{BUILT_IN[name]}", ENTRY_POINT_GROUP)
    else:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        if name not in installed.names:
            known = ", ".join([*BUILT_IN, *sorted(installed.names)])
            raise StartupError(f"--tokenizer-backend must be auto or one of {known}, not {name!r}.")
        point = installed[name]
    try:
        kind = point.load()
    except ImportError as error:
        raise StartupError(f"Cannot load the {name} backend: {one_line(error)}.") from None
    if not (isinstance(kind, type) and issubclass(kind, Tokenizer)):
        raise StartupError(f"{point.value} is not a subclass of tokenwire_server.plugin.Tokenizer.")
    return kind


def _probe(tokenizer: Tokenizer, backend: str) -> None:
    """Warns of a tokenizer whose rules do not match its vocabulary, which fails in no other way."""
    text = "round trip 1 2" if tokenizer.traits.encodes_text else "1 2"
    decoded = decode(tokenizer.decoder(skip_special=False), tokenizer.encode_text(text))
    if decoded.strip() != text:
        log.warning("The %s tokenizer decodes %r as %r. Check its files.", backend, text, decoded)
