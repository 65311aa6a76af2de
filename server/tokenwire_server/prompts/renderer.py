"""The contract of a renderer."""

from typing import NamedTuple, Protocol

from tokenwire_server.chat.capability import Missing
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.shaping.placeholders import Placeholder
from tokenwire_server.prompts.text.id_cache import IdCache


class RenderContext(NamedTuple):
    """What a renderer needs to know of the call, besides its conversation."""

    cache_salt: str = ""
    """Calls share cached work only if their salts are equal."""
    context_length: int | None = None
    """If set, a renderer may give up on a prompt that is far longer."""
    takes_packed_ids: bool = False
    """The prompt's ids may be an array of 32-bit numbers, which needs no Python object for each."""


class Renderer(Protocol):
    source: str
    """The text of the chat template, if it has one."""
    cache: IdCache | None
    keeps_histories: bool
    """Whether it holds on to the messages of long conversations, for their next requests."""
    effort_variables: frozenset[str]
    """The template variables that a conversation's `reasoning_effort` may set."""

    @property
    def placeholder(self) -> Placeholder | None:
        """What `render` writes for each image. None if it cannot show images."""

    @property
    def missing(self) -> Missing:
        """Whichever of TOOLS, MARKER_PROTECTION and REASONING_EFFORT this renderer lacks."""

    def render(self, conversation: Conversation) -> Prompt:
        """Returns the prompt, or raises InvalidRequestError. Called from several threads."""

    def write(self, conversation: Conversation) -> str:
        """The format's own text, with nothing repaired or protected, or "" if it refuses."""
