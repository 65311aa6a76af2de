"""Finds a folder's chat templates."""

from pathlib import Path

from tokenwire_server.checkpoint.files import read_json, read_text
from tokenwire_server.startup import StartupError

WITH_IMAGES = "with/images"
"""The name for a processor's template, where the tokenizer has another. No file can have it."""


def chat_templates(folder: Path, for_images: bool = False) -> dict[str, str]:
    """Returns templates by name, from the first place that has any. The main one is "default"."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    tokenizers = _templates_in(folder / "tokenizer_config.json")
    if tokenizers and not for_images:
        return tokenizers
    processors = _templates_in(folder / "chat_template.json")
    if tokenizers and processors.get("default") not in (None, tokenizers.get("default")):
        return tokenizers | {WITH_IMAGES: processors["default"]}
    return tokenizers or processors


def _templates_in(path: Path) -> dict[str, str]:
    match read_json(path).get("chat_template"):
        case None | "" | []:
            return {}
        case str(template):
            return {"default": template}
        case dict(named) if all(isinstance(template, str) for template in named.values()):
            return named
        case list(entries) if all(_is_named_template(entry) for entry in entries):
            return {entry["name"]: entry["template"] for entry in entries}
    raise StartupError(f"{path}: chat_template must be a string or a list of named templates.")


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )
