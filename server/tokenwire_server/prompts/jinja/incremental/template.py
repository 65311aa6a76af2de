"""A second compilation of a chat template, with hooks that let a render start at a bookmark."""

import jinja2

from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.prompts.jinja.chat_template import ChatTemplate
from tokenwire_server.prompts.jinja.incremental.bookmarks import (
    Bookmark,
    CannotResumeError,
    HookedRender,
)
from tokenwire_server.prompts.jinja.incremental.loop_analysis import HOOKS, Reads, add_hooks
from tokenwire_server.prompts.jinja.sandbox import SANDBOX, compile_tree, run


class ResumableTemplate:
    def __init__(self, chat: ChatTemplate, hooked: jinja2.Template, reads: Reads) -> None:
        self._chat = chat
        self._hooked = hooked
        self._reads = reads

    def render_from(self, start: Bookmark | None, rest: Conversation) -> tuple[str, Bookmark]:
        """The text that follows `start`, and a new bookmark.

        `rest` has the messages that follow all but the last of the bookmark's. Raises
        CannotResumeError, or InvalidRequestError, into which the sandbox turns a hook's error.
        """
        dialect, max_length = self._chat.profile.dialect, self._chat.template.max_length
        messages = [*(start.messages[:-1] if start else ()), *map(dialect.message, rest.messages)]
        render = HookedRender(self._reads, SANDBOX.globals, messages, start)
        variables = {**self._chat.variables(dialect, rest, messages), HOOKS: render.hooks}
        text = run(self._hooked, variables, max_length, render.pieces)
        if not render.bookmark or render.skipped + len(text) > max_length:
            raise CannotResumeError
        return text, render.bookmark


def resumable(chat: ChatTemplate) -> ResumableTemplate | None:
    """None if it is not safe to skip iterations of the template's loop over the messages."""
    tree = SANDBOX.parse(chat.template.source)
    reads = add_hooks(tree)
    return ResumableTemplate(chat, compile_tree(tree), reads) if reads else None
