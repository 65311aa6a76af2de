"""Takes a conversation through the repairs in order.

Formats drop or refuse what they did not foresee, often in silence. What one can show is found by
rendering samples when the question first comes up, and a history that it can show is left as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import CallsWriter, Conversation, Message
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.prompts.history.opening import OpeningFitter
from tokenwire_server.prompts.history.roles import RoleFitter, StrayResultError
from tokenwire_server.prompts.history.rounds import RoundFitter
from tokenwire_server.prompts.history.trials import Trials, leading_instructions


class HistoryFitter:
    def __init__(self, write: SampleRenderer[str]) -> None:
        self._without_tools, self._with_tools = (_Fitter(Trials(write, on)) for on in (False, True))

    def fit(self, conversation: Conversation, write_calls: CallsWriter) -> Conversation:
        if conversation.is_fitted:
            return conversation
        fitter = self._with_tools if conversation.tools else self._without_tools
        try:
            messages = fitter.fit(conversation.messages, write_calls)
        except StrayResultError as error:
            index = next(n for n, sent in enumerate(conversation.messages) if sent is error.result)
            problem = "answers no call, and the model's format shows a result only after its call"
            raise InvalidRequestError(problem, field=f"messages[{index}]") from None
        return replace(conversation, messages=messages, is_fitted=True)


class _Fitter:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._rounds = RoundFitter(trials)
        self._roles = RoleFitter(trials)
        self._opening = OpeningFitter(trials)

    def fit(self, messages: Sequence[Message], write_calls: CallsWriter) -> list[Message]:
        count = leading_instructions(messages)
        instructions, rest = messages[:count], messages[count:]
        if self._trials.empty_answer:
            # A reply that was cut off while thinking has no text, and must not block the chat.
            rest = [*map(_with_some_text, rest[:-1]), *rest[-1:]]
        if any(message.calls for message in rest):
            rest = self._rounds.fit(rest, write_calls)
        return self._opening.fit(instructions, self._roles.fit(rest, bool(instructions)))


def _with_some_text(message: Message) -> Message:
    is_empty = message.role == "assistant" and not message.calls and not any(message.texts)
    return replace(message, content=" ") if is_empty else message
