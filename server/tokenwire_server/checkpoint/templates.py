"""Finds a folder's chat templates."""

from pathlib import Path

from tokenwire_server.checkpoint.files import read_json, read_text
from tokenwire_server.startup import StartupError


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
    # The processor's template shows images, but often only the tokenizer's shows tools. So each
    # request gets the one that vLLM would choose.
    with_tools = tokenizers.get("tool_use", tokenizers.get("default"))
    if with_tools and processors.get("default", with_tools) != with_tools:
        return {"tool_use": with_tools} | processors
    return processors or tokenizers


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
