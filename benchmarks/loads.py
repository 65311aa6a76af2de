"""The loads that front ends are measured on, and the model and the engine's pace for each."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import agent, texts
from benchmarks.clients import Messages
from harness import paced_core
from harness.processes import SMOLLM2, Process, running_paced_core


class Setup:
    def __init__(self, step_ms: float, is_agent_load: bool = False) -> None:
        self.is_agent_load = is_agent_load
        self.tools = agent.TOOLS if is_agent_load else []
        self._step_ms = step_ms
        self._reply = agent.REPLY if is_agent_load else paced_core.REPLY

    @cached_property
    def model(self) -> str:
        if not self.is_agent_load:
            return SMOLLM2
        self._folder = tempfile.TemporaryDirectory()
        agent.write_model(Path(self._folder.name))
        return self._folder.name

    @cached_property
    def reply_ids(self) -> list[int]:
        return list(self._tokenizer.encode(self._reply).ids)

    def core(self) -> AbstractContextManager[tuple[Process, list[str]]]:
        options = ("--reply", self._reply, "--context-length", agent.CONTEXT_LENGTH)
        return running_paced_core(
            *options * self.is_agent_load, step_ms=self._step_ms, tokenizer=self._tokenizer_file
        )

    def expected_text(self, count: int) -> str:
        """What a client should read from a reply of so many tokens."""
        if self.is_agent_load:  # Its first token only opens the thought.
            return "" if count == 1 else agent.THOUGHT + agent.ARGUMENTS_TEXT
        ids = itertools.islice(itertools.cycle(self.reply_ids), count)
        return str(self._tokenizer.decode(list(ids))).rstrip("\ufffd")

    def is_same(self, text: str, expected: str) -> bool:
        """Servers differ in the line breaks that they keep around a thought."""
        return (text.replace("\n", "") if self.is_agent_load else text) == expected

    @cached_property
    def _tokenizer_file(self) -> Path:
        if self.is_agent_load:
            return Path(self.model, "tokenizer.json")
        return Path(hf_hub_download(SMOLLM2, "tokenizer.json"))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self._tokenizer_file))


@dataclass(frozen=True)
class Load:
    setup: Setup
    requests: int
    concurrency: int
    tokens: int | None
    """None: the whole reply, once."""
    chats: Iterator[Messages]
    """It never ends, and no two of its chats are the same."""


def _after(history: Messages) -> Iterator[Messages]:
    return (history + texts.question(number) for number in itertools.count())


PLAIN, FAST, AGENT = SETUPS = Setup(20), Setup(10), Setup(20, is_agent_load=True)
_UNSEEN = (texts.history(number) + texts.question(number) for number in itertools.count(1))
LOADS = {
    "stream64": Load(PLAIN, 64, 64, 400, _after([])),
    "stream512": Load(FAST, 512, 512, 400, _after([])),
    "short": Load(PLAIN, 2000, 64, 1, _after([])),
    "known": Load(PLAIN, 300, 16, 1, _after(texts.history(0))),
    "unseen": Load(PLAIN, 200, 16, 1, _UNSEEN),
    "tools": Load(AGENT, 64, 64, None, _after([])),
    "session": Load(AGENT, 96, agent.SESSIONS, 1, map(agent.session, itertools.count())),
    "growing": Load(AGENT, 96, agent.SESSIONS, 1, map(agent.growing_session, itertools.count())),
}
