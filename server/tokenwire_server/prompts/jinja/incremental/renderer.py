"""Remembers long conversations, so that the next request of each costs only its new messages."""

import logging
import threading
from array import array

from cachetools import LRUCache

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.jinja.incremental.bookmarks import CannotResumeError
from tokenwire_server.prompts.jinja.incremental.resume import History, Resumer
from tokenwire_server.prompts.jinja.incremental.template import ResumableTemplate, resumable
from tokenwire_server.prompts.jinja.renderer import JinjaRenderer
from tokenwire_server.prompts.renderer import NO_CONTEXT, RenderContext
from tokenwire_server.prompts.shaping.placeholders import Placeholder
from tokenwire_server.tokenizers.slicing import as_list

log = logging.getLogger(__name__)

CHECK_EVERY = 256
"""The first prompt that comes from a history is also rendered whole, and then one in so many."""
_FEWEST_MESSAGES = 24  # A shorter conversation is rendered about as quickly as it is resumed.
_MOST_NEW_MESSAGES = 64
_NO_HISTORY = History()


class IncrementalRenderer:
    """A `Renderer` that gives the same prompts as the one that it wraps."""

    def __init__(self, whole: JinjaRenderer, max_bytes: int) -> None:
        self.source = whole.source
        self.cache = whole.cache
        self.effort_variables = whole.effort_variables
        self.write = whole.write
        self.fit = whole.fit
        self.missing = whole.missing
        self.hits = 0
        self._whole = whole
        # Resuming needs the id cache, which exists only if encoding text by text is exact.
        templates = whole.templates.values() if whole.cache else ()
        self._resumable = {template: resumable(template) for template in templates}
        self._resumer = Resumer(whole.prompts)
        self._histories: LRUCache[object, History] = LRUCache(max_bytes, lambda kept: kept.size)
        self._lock = threading.Lock()

    @property
    def keeps_messages(self) -> bool:
        return any(self._resumable.values())

    @property
    def placeholder(self) -> Placeholder | None:
        return self._whole.placeholder

    def render(self, conversation: Conversation, context: RenderContext = NO_CONTEXT) -> Prompt:
        conversation, chosen = self._whole.choose(conversation, context)
        ids, must_check = None, False
        if _is_worth_remembering(conversation) and (template := self._resumable.get(chosen)):
            old = self._find(conversation, context, template)
            if old.messages and (ids := self._resume(conversation, context, template, old, old)):
                must_check = not self.hits % CHECK_EVERY
                self.hits += 1
                if self.cache:
                    self.cache.hits += len(old.messages)
            else:
                ids = self._resume(conversation, context, template, _NO_HISTORY, old)
        if ids and not must_check:
            return Prompt(ids if context.takes_packed_ids else as_list(ids))
        prompt = self._whole.prompts.build(conversation, context, chosen.render)
        if ids and ids != array("I", prompt.ids):
            log.warning("Histories are no longer reused: one gave other ids than a whole render")
            self._resumable = {}
        return prompt

    def _find(
        self, conversation: Conversation, context: RenderContext, template: ResumableTemplate
    ) -> History:
        """The longest history that the conversation begins with, or an empty one."""
        messages = list(conversation.messages)
        for count in range(len(messages) - 1, _FEWEST_MESSAGES - 2, -1)[:_MOST_NEW_MESSAGES]:
            with self._lock:
                history = self._histories.get(_key(conversation, context, template, count))
            if history and history.messages == messages[:count]:
                return history
        return _NO_HISTORY

    def _resume(
        self,
        conversation: Conversation,
        context: RenderContext,
        template: ResumableTemplate,
        start: History,
        outdated: History,
    ) -> "array[int] | None":
        """Renders on from `start`, and stores the new history in place of `outdated`."""
        try:
            ids, new = self._resumer.build(conversation, context, template, start)
        except (CannotResumeError, InvalidRequestError):  # The whole render says what is wrong.
            return None
        with self._lock:
            if count := len(outdated.messages):
                self._histories.pop(_key(conversation, context, template, count), None)
            if new.size <= self._histories.maxsize // 8:  # One must not push out all the others.
                self._histories[_key(conversation, context, template, len(new.messages))] = new
        return ids


def _is_worth_remembering(conversation: Conversation) -> bool:
    is_long = len(conversation.messages) >= _FEWEST_MESSAGES
    return is_long and not conversation.continue_final and not conversation.images


def _key(
    conversation: Conversation, context: RenderContext, template: ResumableTemplate, count: int
) -> object:
    """Hashes only three of the first `count` messages, so a hit must still be compared whole."""
    some = (conversation.messages[index] for index in (1, count - 2, count - 1))
    sample = tuple((*message.texts, message.call_id, message.reasoning) for message in some)
    return context.cache_salt, template, count, hash(sample)
