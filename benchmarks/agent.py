"""A coding agent's traffic: many tools, a long history, and a reply that thinks and then calls."""

import inspect
import json
import textwrap
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download

from benchmarks.clients import Messages
from benchmarks.texts import question
from harness.processes import SMOLLM2

_TEXT = "".join(topics.values())
THOUGHT = " ".join(_TEXT[:1500].split())
_ARGUMENTS = {"path": "wrap.py", "content": inspect.getsource(textwrap)[:1500]}
ARGUMENTS_TEXT = json.dumps(_ARGUMENTS)
_CALL = json.dumps({"name": "tool_0", "arguments": _ARGUMENTS})
REPLY = f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{_CALL}\n</tool_call>"
CONTEXT_LENGTH = 262_144
SESSIONS, ROUNDS = 4, 100
TOOLS = [
    {
        "name": f"tool_{number}",
        "description": _TEXT[number * 400 :][:400],
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string"} for key in _ARGUMENTS},
        },
    }
    for number in range(20)
]
_RENAMED = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
    "<gh_stars>": "<tool_response>",
    "<issue_start>": "</tool_response>",
}


def write_model(folder: Path) -> None:
    """SmolLM2 with Qwen3's markers and chat template."""
    tokenizer, config = (
        json.loads(Path(hf_hub_download(SMOLLM2, name)).read_text())
        for name in ("tokenizer.json", "config.json")
    )
    vocabulary = tokenizer["model"]["vocab"]
    for token in tokenizer["added_tokens"]:
        if marker := _RENAMED.get(token["content"]):
            vocabulary[marker] = vocabulary.pop(token["content"])
            token.update(content=marker, special=False)
    files = distribution("trl").files or ()
    template = next(file for file in files if file.name == "qwen3.jinja").read_text()
    for name, content in {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": template},
        "config.json": config | {"max_position_embeddings": CONTEXT_LENGTH},
    }.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").symlink_to(hf_hub_download(SMOLLM2, "model.safetensors"))


def session(number: int) -> Messages:
    """One of four sessions of 300 KB, with a new question at its end."""
    return [*rounds("Task", number % SESSIONS, ROUNDS), *question(number)]


def growing_session(number: int) -> Messages:
    """One of four sessions that gain a call and its result of 3 KB with each request.

    Each goes from 88 rounds to 112, and is then followed by another.
    """
    later, grown = divmod(number // SESSIONS, 25)
    return rounds(f"Job {later},", number % SESSIONS + SESSIONS, ROUNDS - 12 + grown)


def rounds(title: str, which: int, count: int) -> Messages:
    messages: Messages = [{"role": "user", "content": f"{title} {which}"}]
    for number in range(count):
        function = {"name": "tool_1", "arguments": json.dumps({"path": f"file{number}.py"})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        result = _TEXT[which * 350 + number * 3000 :][:3000]
        messages.append({"role": "assistant", "content": "Reading on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages
