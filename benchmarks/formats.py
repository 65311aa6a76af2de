"""The cost of reading a thought and a call, beside vLLM's parsers, and of deriving a syntax."""

import json
import os
import re
import statistics
import tempfile
import time
from importlib.metadata import distribution
from pathlib import Path

import regex
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness.processes import SMOLLM2, VLLM_WITHOUT_GPU
from tokenwire_server.app.loading.loader import load_model
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.conversation import Call, Conversation, Function, Message
from tokenwire_server.chat.events import Arguments
from tokenwire_server.chat.job import Job, Sampling, Step
from tokenwire_server.formats.detection import detect
from tokenwire_server.output.choice import Choice, OutputOptions
from tokenwire_server.service import ServedModel

TEMPLATES = {
    file.stem: file.read_text()
    for file in distribution("trl").files or ()
    if file.suffix == ".jinja"
}
# For each template: the token that ends its calls, and vLLM's parsers for its reasoning and calls.
FAMILIES = {
    "qwen3": ("<|im_end|>", "qwen3", "hermes"),
    "qwen3_6": ("<|im_end|>", "qwen3", "qwen3_coder"),
    "glm4moe_training": ("<|observation|>", "glm45", "glm45"),
    "gemma4_v5": ("<|tool_response>", "gemma4", "gemma4"),
}
_SPECIAL = re.compile(r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>')
_ADDED = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")
_CODE = (
    'def mean(values):\n    """The average."""\n    return {"mean": sum(values) / len(values)}\n'
)
_THOUGHT = "The file needs a helper, so I will write one and then check it. " * 20
_WRITE = Function(
    "write", "Writes.", {"type": "object", "properties": {"text": {"type": "string"}}}
)
_QUESTION = Conversation([Message("user", "Add a helper.")], [_WRITE])


def _load(template: str, end: str, reasoning: str = "auto", calls: str = "auto") -> ServedModel:
    """SmolLM2's vocabulary, with the template's markers as tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    tokenizer.add_special_tokens([end, *sorted(set(_SPECIAL.findall(template)))])
    tokenizer.add_tokens(sorted(set(_ADDED.findall(template))))
    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(end)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"bos_token": "<|endoftext|>", "eos_token": end})
        )
        (folder / "chat_template.jinja").write_text(template)
        settings = ServeSettings(
            model=name, engine="none", reasoning_parser=reasoning, tool_call_parser=calls
        )
        return load_model(settings, [])


def _microseconds_per_token(model: ServedModel, size: int) -> float:
    assert model.renderer
    arguments = {"text": _CODE * (size // len(_CODE)) + "# end"}
    call = Call("call00001", _WRITE.name, arguments, json.dumps(arguments))
    messages = [*_QUESTION.messages, Message("assistant", "", calls=[call], reasoning=_THOUGHT)]
    whole = model.renderer.write(Conversation(messages, [_WRITE], add_generation_prompt=False))
    reply = whole.removeprefix(model.renderer.write(_QUESTION)).rstrip()
    ids = model.tokenizer.encode(reply, add_special=False, parse_special=True)
    prompt = model.renderer.render(_QUESTION)
    start = model.format.start(prompt.ids, "", [_WRITE])
    options = OutputOptions(format=model.format, start=start, tools=[_WRITE])
    job = Job(prompt, Sampling(max_tokens=len(ids), stop_ids=model.eos_ids))
    read: list[str] = []
    started = time.process_time()
    choice = Choice(0, job, options, model.tokenizer)
    for token_id in ids:
        read += [
            event.text for event in choice.feed(Step([token_id])).events if type(event) is Arguments
        ]
    seconds = time.process_time() - started
    if json.loads("".join(read)) != arguments:
        raise RuntimeError("the arguments were misread")
    return seconds / len(ids) * 1e6


def reading() -> None:
    print("| Template | Ours, 4 KB | vLLM's, 4 KB | Ratio | Ours, 100 KB | Ours, 1 MB |")
    print("|---|---|---|---|---|---|")
    for name, (end, reasoning, calls) in FAMILIES.items():
        derived = _load(TEMPLATES[name], end)
        peer = _load(TEMPLATES[name], end, f"vllm:{reasoning}", f"vllm:{calls}")
        loads = [(derived, 4000), (peer, 4000), (derived, 100_000), (derived, 1_000_000)]
        runs = [[_microseconds_per_token(*load) for load in loads] for _ in range(5)]
        ours, theirs, large, huge = map(statistics.median, zip(*runs, strict=True))
        small = f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}×"
        print(f"| {name} | {small} | {large:.1f} | {huge:.1f} |")


def deriving() -> None:
    seconds = {}
    for name, template in TEMPLATES.items():
        if not name.endswith("_training"):
            model = _load(template, "<|im_end|>", "none", "none")
            assert model.renderer
            regex.purge()  # Loading has compiled the same patterns already.
            started = time.perf_counter()
            detect(model.renderer.write, template, model.tokenizer, model.eos_ids)
            seconds[name] = time.perf_counter() - started
    slowest, middle = max(seconds, key=seconds.__getitem__), statistics.median(seconds.values())
    print(f"Deriving {len(seconds)} templates: {middle:.3f} s in the median")
    print(f"The slowest, {slowest}: {seconds[slowest]:.3f} s")


if __name__ == "__main__":
    os.environ.update(VLLM_WITHOUT_GPU)
    reading()
    deriving()
