"""The contract of a renderer."""

from typing import Protocol

from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.cache import IdCache


class Renderer(Protocol):
    unsupported: dict[str, str]
    """Why it lacks "tools" or "marker_protection", for each that it lacks."""
    source: str
    """The text of the chat template, if it has one."""
    cache: IdCache | None

    def render(self, conversation: Conversation) -> Prompt:
        """Returns the prompt, or raises InvalidRequestError. Called from several threads."""
