"""A chat template as a model, and the turns that transformers renders with it."""

import codecs
import json
import re
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from llguidance import LLMatcher
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import files
from tests.support.examples import tool, user
from tests.support.llama_cpp_templates import llama_cpp_templates
from tests.support.replies import plan_for, read
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tokenwire.v1.generation_pb2 import FINISH_REASON_STOP as STOP
from tokenwire.v1.generation_pb2 import FINISH_REASON_TOOL_CALLS as TOOL_CALLS
from tokenwire_server.tokenizers.guidance import guidance_tokenizer

_BOS, _EOS = "<|first|>", "<|last|>"
_SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"]+?[|｜]?>|<[a-z_]+\|>|<\|\"\|>|</?(?:s|bos|eos|sop)>|<(?:start|end)_of_\w+>"
    r"|\[/?[A-Z][A-Z_]{3,}\]|\[e~\[|\]~!?b[\[\]]"
)
_ADDED = re.compile(
    r"</?(?:think|mm:think|tool_call|tool_response|arg_key|arg_value|assistant)>|｜DSML｜"
    r"|\]<\]minimax\[>\["
)
_OTHER_MARKUP = re.compile(r"</?(?:atem:)?(?:function(?:_calls)?|parameter|invoke)\b")
# The tokens with which released models end a turn that has calls.
_AFTER_CALLS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|tools_suffix|>")
_ID_AS_GIVEN = "{%- set formatted_id = tool_call['id'] -%}"

THOUGHT, ANSWER = "The tide decides it.\nSo look first.", "Bring boots, 1 < 2 & all."
TIDE = ("get_tide", {"port": "São Luís", "zip": "06500", "days": 3, "metric": True})
LOG = ("add_log", {"text": "line one\n  line two", "tags": ["a", "b c"], "spot": {"lat": -2.5}})
NOW = ("now", {})


def _typed(kind, **more):
    return {"type": kind, "description": "A value.", **more}


TOOLS = [
    tool(
        "get_tide",
        port=_typed("string"),
        zip=_typed("string"),
        days=_typed("integer"),
        metric=_typed("boolean"),
    ),
    tool(
        "add_log",
        text=_typed("string"),
        tags=_typed("array", items=_typed("string")),
        spot=_typed("object", properties={"lat": _typed("number")}, required=["lat"]),
    ),
    tool("now"),
]


class Turn(NamedTuple):
    thought: str = ""
    text: str = ""
    calls: tuple = ()


TURNS = [
    Turn(thought, text, calls)
    for thought in ("", THOUGHT)
    for text, calls in [
        (ANSWER, ()),
        *(("", (call,)) for call in (TIDE, LOG, NOW)),
        ("", (TIDE, LOG)),
        (ANSWER, (TIDE, NOW, LOG)),
    ]
]


def _rot13(text):
    return codecs.encode(text, "rot13")


def _in_other_brackets(text):
    return _rot13(text).translate(str.maketrans("<>[]|", "⟦⟧⟪⟫¦"))


RENAMINGS = {"as released": str, "renamed": _rot13, "renamed, and no tokens": _in_other_brackets}


class Family:
    def __init__(self, template, renaming="as released"):
        self._rename = RENAMINGS[renaming]
        self._has_tokens = renaming != "renamed, and no tokens"
        self._original = template
        self._texts = {}
        self.template = template
        if renaming != "as released":
            self.template = _OTHER_MARKUP.sub(lambda found: _rot13(found[0]), template)
            markers = re.compile(f"{_SPECIAL.pattern}|{_ADDED.pattern}")
            self.template = markers.sub(lambda found: self._rename(found[0]), self.template)

    def _render(self, messages, tools, **options):
        options |= {"bos_token": _BOS, "eos_token": _EOS, "chat_template": self.template}
        return render_jinja_template([messages], tools=tools, **options)[0][0]

    @cached_property
    def tools(self):
        with suppress(Exception):
            return TOOLS if "metric" in self._render([user("Hi")], TOOLS) else None

    @cached_property
    def prompt(self):
        return self._render([user("Hi")], self.tools, add_generation_prompt=True)

    def text_of(self, turn):
        """What follows the prompt, or None if the template cannot show all of the turn."""
        if (key := repr(turn)) not in self._texts:
            self._texts[key] = self._text_of(turn)
        return self._texts[key]

    def _text_of(self, turn):
        message = {"role": "assistant", "content": turn.text}
        if turn.thought and "'thoughts'" in self.template:
            blocks = {"thoughts": turn.thought, "response": turn.text}
            message["content"] = {"blocks": [{"type": k, "text": v} for k, v in blocks.items()]}
        elif turn.thought:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.thought)
        if turn.calls:
            functions = [{"name": name, "arguments": values} for name, values in turn.calls]
            call_id = "functions.{name}:{n}" if _ID_AS_GIVEN in self.template else "call0000{n}"
            message["tool_calls"] = [
                {"id": call_id.format(n=n, **function), "type": "function", "function": function}
                for n, function in enumerate(functions)
            ]
        parts = [turn.thought[:9], turn.text[:9], *(name for name, _ in turn.calls)]
        with suppress(Exception):
            whole = self._render([user("Hi"), message], self.tools)
            reply = whole.removeprefix(self.prompt)
            if reply != whole and all(part in reply for part in parts):
                return reply
        return None

    @cached_property
    def turns(self):
        return [turn for turn in TURNS if (self.tools or not turn.calls) and self.text_of(turn)]

    @property
    def has_markup(self):
        return any(turn.thought or turn.calls for turn in self.turns)

    @cached_property
    def folder(self):
        released = Family(self._original) if self.template != self._original else self
        texts = [released.text_of(turn) for turn in released.turns]
        spelled = "".join([self._original, *texts])
        answer = next((text for text in texts if ANSWER in text), "").rpartition(ANSWER)[2]
        ends = [*_ADDED.findall(answer), *_SPECIAL.findall(answer)][-1:]
        ends = [self._rename(marker) for marker in (*ends, *_AFTER_CALLS) if marker in spelled]
        ends = list(
            dict.fromkeys([_EOS, *(marker for marker in ends if marker != self._rename(_EOS))])
        )
        special, added = (
            [self._rename(marker) for marker in dict.fromkeys(pattern.findall(spelled))]
            for pattern in (_SPECIAL, _ADDED)
        )
        markers = ([*special, *ends], added) if self._has_tokens else (ends, ())
        tokenizer = files.small_tokenizer([_BOS, *markers[0]], markers[1])
        return files.new_folder(
            {
                "tokenizer.json": tokenizer.to_str(),
                "tokenizer_config.json": {"bos_token": _BOS, "eos_token": _EOS},
                "generation_config.json": {"eos_token_id": list(map(tokenizer.token_to_id, ends))},
                "chat_template.jinja": self.template,
            }
        )

    @cached_property
    def model(self):
        model = load.__wrapped__(self.folder)
        return model.with_engine(ScriptedEngine(model.tokenizer, context_length=10**7))

    def encode(self, text):
        """The ids of a reply, up to its first end-of-turn id. One is added if it has none."""
        tokenizer = self.model.tokenizer
        ids = tokenizer.encode(text + _EOS, add_special=False, parse_special=True)
        return ids[
            : next(n for n, token_id in enumerate(ids) if token_id in self.model.eos_ids) + 1
        ]

    def ids_of(self, turn):
        return self.encode(self.text_of(turn).rstrip())

    def read(self, *steps, **options):
        return read(self.model, steps, **{"tools": self.tools, **options})

    def matcher(self, **options):
        """The request's grammar. As in vLLM, it knows only the tokenizer's own EOS."""
        model, eos = self.model, self.model.tokenizer.eos_token_id
        grammar = (
            plan_for(model, **{"tools": self.tools, **options}).choices[0].job.sampling.grammar
        )
        vocabulary = guidance_tokenizer(model.tokenizer, model.engine.vocab_size, frozenset({eos}))
        return LLMatcher(vocabulary, grammar, log_level=0)

    def accepts(self, ids, **options):
        matcher = self.matcher(**options)
        for token_id in ids:
            if not matcher.compute_logit_bias()[token_id]:
                return False
            matcher.consume_token(token_id)
        return True


def as_turn(choice):
    message = choice.message
    calls = tuple((call.name, json.loads(call.arguments)) for call in message.tool_calls)
    return Turn(message.reasoning.strip(), message.content.strip(), calls)


def assert_read_back(subject):
    for turn in subject.turns:
        choice = subject.read(subject.ids_of(turn))
        assert as_turn(choice) == turn, subject.text_of(turn)
        assert choice.finish_reason == (TOOL_CALLS if turn.calls else STOP)


def _with_ids_as_given(template):
    """llama.cpp's copies of Kimi's template make up a call's id. Moonshot's write the caller's."""
    template, count = re.subn(r"\{%- set formatted_id = .*", _ID_AS_GIVEN, template)
    assert count == 1
    # Their queue of ids needs a list that can be changed, which transformers' sandbox forbids.
    return re.sub(r"\{%- set _ = tool_response_queue.*", "", template)


_BEYOND_TRL = {
    "apertus": ("Apertus-8B-Instruct", str),
    "kimi_k2": ("moonshotai-Kimi-K2", _with_ids_as_given),
    "kimi_k2_thinking": ("Kimi-K2-Thinking", _with_ids_as_given),
    "minimax_m3": ("MiniMax-M3", str),
    "ministral_3": ("mistralai-Ministral-3-14B-Reasoning-2512", str),
}


def template_of(name):
    if name not in _BEYOND_TRL:
        return files.trl_templates()[name]
    file, adapt = _BEYOND_TRL[name]
    return adapt(llama_cpp_templates()[file])


@cache
def family(name, renaming="as released"):
    return Family(template_of(name), renaming)


def strict(tools):
    return [entry | {"function": entry["function"] | {"strict": True}} for entry in tools]


# A template for each way of writing a turn. The others differ from one of these only elsewhere.
SYNTAXES = [
    *("deepseekv4_1_flash", "gemma4", "gemma4_v5", "gemma4_v7_training", "glm4moe", "glm5_1"),
    *("gptoss", "inkling", "laguna", "laguna_v4", "lfm2_2_5", "lfm2_2_5_v3", "lfm2_2_5_vl_v2"),
    *("llama3_1", "mistral_large_4", "muse_glimmer", "muse_spark", "nemotron_3_nano"),
    *("olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_6", "qwen3_coder_v2"),
    *("apertus", "kimi_k2", "kimi_k2_thinking", "minimax_m3"),
]
