"""Real tokenizer files and chat templates, and model folders made from them."""

import json
import re
import shutil
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import tokenizers

from harness import hub
from tests.support.llama_cpp_templates import llama_cpp_templates

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
BERT, XLMR = "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"
MISTRAL_DATA = Path(distribution("mistral-common").locate_file("mistral_common/data"))
TEKKEN = MISTRAL_DATA / "tekken_240718.json"
MISTRAL_V3 = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"
MISTRAL_V7 = MISTRAL_DATA / "mistral_instruct_tokenizer_241114.model.v7"
DATA = Path(__file__).parent.parent / "data"
SMALL_VOCABULARY = 4000

_SCRATCH = tempfile.TemporaryDirectory(prefix="tokenwire-tests-")
_TEKKEN_SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
]
# Tags in which templates of real models write control tokens.
_MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+?[|｜]?>|<[a-z_]+\|>|</?(?:s|bos|eos|sop)>|<(?:start|end)_of_\w+>"
    r"|<\|[a-z_]+>|<\|\"\|>|\[gMASK\]|\[/?[A-Z][A-Z_]{3,}\]"
)
_PLAIN_MARKERS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]


def new_folder(files=None):
    """A folder that lasts as long as the test run. Values are text, JSON data or files to copy."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, folder / name)
        elif isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@cache
def hub_files(name):
    patterns = ["config.json", "generation_config.json", "token*.json", "special*.json", "*.model"]
    patterns.append("chat_template.jinja")
    return hub.snapshot(name, patterns)


@cache
def trl_templates():
    paths = [file for file in distribution("trl").files if file.suffix == ".jinja"]
    return {path.stem: path.read_text() for path in sorted(paths)}


@cache
def all_templates():
    """trl's, and those of llama.cpp's that differ from them."""
    known = set(trl_templates().values())
    others = {name: text for name, text in llama_cpp_templates().items() if text not in known}
    return trl_templates() | dict(sorted(others.items()))


@cache
def _small_gpt2():
    definition = json.loads((hub_files(GPT2) / "tokenizer.json").read_text())
    model = definition["model"]
    model["vocab"] = {token: i for token, i in model["vocab"].items() if i < SMALL_VOCABULARY}
    model["merges"] = model["merges"][: SMALL_VOCABULARY - 256]
    return json.dumps({**definition, "added_tokens": []})


def small_tokenizer(special=(), added=()):
    """GPT-2's commonest tokens, which load in milliseconds, and the given markers."""
    tokenizer = tokenizers.Tokenizer.from_str(_small_gpt2())
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    return tokenizer


@cache
def folder_for_template(template, eos="<|im_end|>", plain_markers=True):
    """A model folder without weights, in whose vocabulary the template's markers are tokens."""
    special = dict.fromkeys(["<bos>", eos, *_MARKER.findall(template)])
    added = [text for text in _PLAIN_MARKERS if plain_markers and text in template]
    return new_folder(
        {
            "tokenizer.json": small_tokenizer(special, added).to_str(),
            "tokenizer_config.json": {"bos_token": "<bos>", "eos_token": eos},
            "chat_template.jinja": template,
        }
    )


def qwen_folder():
    return folder_for_template(trl_templates()["qwen3"])


@cache
def shipped_tekken():
    return json.loads(TEKKEN.read_text())


@cache
def tekken_file(version, with_images=False):
    """A small tekken.json of any version. mistral-common ships none after version 3."""
    special = _TEKKEN_SPECIAL_TOKENS + ["[ARGS]", "[CALL_ID]"] * (version >= 11)
    special += ["[THINK]", "[/THINK]"] * (version >= 13)
    special += ["[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"] * (version >= 15)
    config = {
        "version": f"v{version}",
        "pattern": shipped_tekken()["config"]["pattern"],
        "num_vocab_tokens": SMALL_VOCABULARY,
        "default_vocab_size": SMALL_VOCABULARY + 100,
        "default_num_special_tokens": 100,
    }
    content = {
        "config": config,
        "vocab": shipped_tekken()["vocab"][:SMALL_VOCABULARY],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    if with_images:  # As Mistral Small 3.2 has it.
        settings = {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2}
        content["image"] = settings
    if version >= 15:
        effort = {
            "type": "enum",
            "values": ["none", "high"],
            "accepts_none": True,
            "default": "none",
        }
        content["model_settings_builder"] = {"reasoning_effort": effort}
    return new_folder({"tekken.json": content}) / "tekken.json"


def mistral_file(version):
    if version > 7:
        return tekken_file(version)
    return next(MISTRAL_DATA.glob(f"*.model.v{version}"))


KIMI_TOKENS = {
    "[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<|im_user|>": True,
    "<|im_assistant|>": True, "<|im_middle|>": True, "<|tool_call_begin|>": False, "[PAD]": True,
}  # fmt: skip


def kimi_files(rank_file, first_id):
    """Files laid out as Kimi K2's, around another vocabulary. Its last token follows a gap."""
    ids = [*range(first_id, first_id + len(KIMI_TOKENS) - 1), first_id + 255]
    declared = {
        str(token_id): {"content": text, "special": special}
        for token_id, (text, special) in zip(ids, KIMI_TOKENS.items(), strict=True)
    }
    template = (
        "{% for m in messages %}<|im_user|>user<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if tools %}<|tool_call_begin|>{% endif %}<|im_assistant|>assistant<|im_middle|>"
    )
    config = {
        "added_tokens_decoder": declared,
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": template,
    }
    return {"tiktoken.model": rank_file, "tokenizer_config.json": config}
