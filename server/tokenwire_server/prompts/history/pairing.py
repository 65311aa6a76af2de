"""Finds the call that each tool result answers, wherever it stands. No format has a say in it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from tokenwire_server.chat.conversation import Message


@dataclass(slots=True)
class Round:
    """The results of one message's calls, as indexes in the history."""

    answers: list[list[int]]
    """For each call. A call may have no result, or several."""

    @property
    def results(self) -> list[int]:
        return [index for answer in self.answers for index in answer]


def find_rounds(messages: Sequence[Message]) -> dict[int, Round]:
    """By the index of each message with calls.

    A result answers the latest call with its id. If no call has that id, it answers the first call
    of the turn before it that nothing else answers. If there is none, it belongs to no round.
    """
    rounds: dict[int, Round] = {}
    by_id: dict[str | None, deque[list[int]]] = {}
    unknown: defaultdict[int, list[int]] = defaultdict(list)
    turn = -1
    for index, message in enumerate(messages):
        if message.role == "tool":
            if waiting := by_id.get(message.call_id):
                (waiting.popleft() if len(waiting) > 1 else waiting[0]).append(index)
            elif turn in rounds:
                unknown[turn].append(index)
        elif message.calls:
            turn, rounds[index] = index, Round([[] for _ in message.calls])
            latest: defaultdict[str | None, deque[list[int]]] = defaultdict(deque)
            for call, answer in zip(message.calls, rounds[index].answers, strict=True):
                if call.id:
                    latest[call.id].append(answer)
            by_id |= latest
    for turn, indexes in unknown.items():
        unanswered = (answer for answer in rounds[turn].answers if not answer)
        for answer, index in zip(unanswered, indexes, strict=False):
            answer.append(index)
    return rounds
