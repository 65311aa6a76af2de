"""What a checkpoint says about reranking through a prompt, as Qwen3-Reranker does."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenwire_server.checkpoint.files import read_json
from tokenwire_server.checkpoint.modules import read_modules
from tokenwire_server.startup import StartupError

NEEDS_TEMPLATE = (
    "The model reranks through a prompt, and its scores mean nothing without that. Give a "
    "--chat-template that shows the messages with the roles query and document."
)


@dataclass(frozen=True)
class PairPrompt:
    template: str
    answers: Mapping[str, int]
    """A language model's tokens for no, if it has one, and for yes. Empty for a classifier."""
    adds_special_tokens: bool
    """vLLM wraps what an operator's template writes. sentence-transformers wraps nothing."""
    variables: Mapping[str, object]


def stated_answer_ids(folder: Path) -> list[int]:
    """The ids that sentence-transformers' LogitScore module compares, if the model has one."""
    modules = read_modules(folder)
    if not any(module.kind == "LogitScore" for module in modules):
        return []
    config = read_json(folder / modules[-1].path / "config.json")
    if len(modules) > 2 or "true_token_id" not in config:
        raise StartupError("Only a Transformer and a LogitScore with its config.json are served.")
    ids = (config.get("false_token_id"), config["true_token_id"])
    return [token_id for token_id in ids if token_id is not None]


def template_variables(folder: Path) -> Mapping[str, object]:
    """What sentence-transformers would give the template."""
    given = read_json(folder / "sentence_bert_config.json").get("processing_kwargs") or {}
    if others := given.keys() - {"chat_template"}:
        raise StartupError(f"The model sets processing_kwargs.{min(others)}, which is not served.")
    return dict(given.get("chat_template") or {})


def read_vocabulary(folder: Path) -> dict[str, int]:
    definition = read_json(folder / "tokenizer.json")
    entries = definition.get("model", {}).get("vocab") or {}
    if isinstance(entries, list):  # A unigram model has each token with its score.
        entries = {token: token_id for token_id, (token, _) in enumerate(entries)}
    return entries | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
