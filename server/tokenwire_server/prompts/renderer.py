"""The contract of a renderer."""

from typing import NamedTuple, Protocol

from tokenwire_server.chat.capability import Missing
from tokenwire_server.chat.conversation import CallsWriter, Conversation
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.writing import write_json_array
from tokenwire_server.prompts.id_cache import IdCache
from tokenwire_server.prompts.shaping.placeholders import Placeholder


class RenderContext(NamedTuple):
    """What a renderer needs to know of the call, besides its conversation."""

    cache_salt: str = ""
    """Calls share cached work only if their salts are equal."""
    context_length: int | None = None
    """If set, a renderer may give up on a prompt that is far longer."""
    takes_packed_ids: bool = False
    """The prompt's ids may be an array of 32-bit numbers, which needs no Python object for each."""
    write_calls: CallsWriter = write_json_array
    """Writes past calls that the format cannot write itself. `PromptBuilder` sets it."""


NO_CONTEXT = RenderContext()
"""For a conversation that belongs to no call, such as a sample at start-up."""


class Renderer(Protocol):
    source: str
    """The text of the chat template, if it has one."""
    cache: IdCache | None
    effort_variables: frozenset[str]
    """The template variables that a conversation's `reasoning_effort` may set."""
    write: SampleRenderer[str]
    """Gives a sample's text as the format writes it, with nothing repaired or protected."""

    @property
    def keeps_messages(self) -> bool:
        """Whether it may still refer to a conversation's `Message` objects after `render`."""

    @property
    def placeholder(self) -> Placeholder | None:
        """What `render` writes for each image. None if it cannot show images."""

    @property
    def missing(self) -> Missing:
        """Whichever of TOOLS, MARKER_PROTECTION and REASONING_EFFORT this renderer lacks."""

    def fit(self, conversation: Conversation, context: RenderContext) -> Conversation:
        """The conversation as `render` rearranges it, which gives the same prompt."""

    def render(self, conversation: Conversation, context: RenderContext = NO_CONTEXT) -> Prompt:
        """Returns the prompt, or raises InvalidRequestError. Called from several threads."""
