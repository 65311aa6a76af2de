"""Remembers long conversations, so that the next request of each costs only its new turn."""

import logging
import threading
from array import array

from cachetools import LRUCache

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.jinja.dialect import ChatTemplate
from tokenwire_server.prompts.jinja.incremental.bookmarks import CannotResumeError
from tokenwire_server.prompts.jinja.incremental.resume import History, Resumer
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.tokenizers.slicing import as_list

log = logging.getLogger(__name__)

FEWEST_MESSAGES = 24  # A shorter conversation is rendered about as quickly as it is resumed.
CHECK_EVERY = 256
"""The first prompt that comes from a history is also built whole, and then one in so many."""
_MOST_NEW_MESSAGES = 64
_NEW = History()


class Histories:
    def __init__(self, prompts: TextPrompts, max_bytes: int) -> None:
        self._prompts = prompts
        self._resumer = Resumer(prompts)
        self._known: LRUCache[object, History] = LRUCache(max_bytes, lambda history: history.size)
        self._lock = threading.Lock()
        self.is_on = bool(prompts.cache)  # It is there only if ids can be cut at control tokens.
        self.hits = 0

    def build(self, conversation: Conversation, template: ChatTemplate) -> Prompt:
        """Gives what `TextPrompts.build` gives."""
        ids, is_checked = None, False
        if self._suits(conversation, template):
            old = self._find(conversation, template)
            if old is not _NEW and (ids := self._resume(conversation, template, old, old)):
                is_checked = not self.hits % CHECK_EVERY
                self.hits += 1
                assert self._prompts.cache
                self._prompts.cache.hits += len(old.messages)
            else:
                ids = self._resume(conversation, template, _NEW, old)
        if ids and not is_checked:
            return Prompt(ids if conversation.takes_packed_ids else as_list(ids))
        prompt = self._prompts.build(conversation, template.render)
        if ids and ids != array("I", prompt.ids):
            log.warning("Histories are no longer reused: one gave other ids than a whole render")
            self.is_on = False
        return prompt

    def _suits(self, conversation: Conversation, template: ChatTemplate) -> bool:
        return (
            self.is_on
            and len(conversation.messages) >= FEWEST_MESSAGES
            and template.template.takes_bookmarks
            and not (conversation.continue_final or conversation.images)
        )

    def _find(self, conversation: Conversation, template: ChatTemplate) -> History:
        messages = list(conversation.messages)
        for count in range(len(messages) - 1, FEWEST_MESSAGES - 2, -1)[:_MOST_NEW_MESSAGES]:
            with self._lock:
                history = self._known.get(_key(conversation, template, count))
            if history and history.messages == messages[:count]:
                return history
        return _NEW

    def _resume(
        self, conversation: Conversation, template: ChatTemplate, start: History, outdated: History
    ) -> "array[int] | None":
        try:
            ids, new = self._resumer.build(conversation, template, start)
        except (CannotResumeError, InvalidRequestError):  # The whole build says what is wrong.
            return None
        with self._lock:
            if outdated is not _NEW:
                self._known.pop(_key(conversation, template, len(outdated.messages)), None)
            if new.size <= self._known.maxsize // 8:  # One must not push out everybody else's.
                self._known[_key(conversation, template, len(new.messages))] = new
        return ids


def _key(conversation: Conversation, template: ChatTemplate, count: int) -> object:
    """Tells most beginnings of `count` messages apart by a few of them. A hit is compared whole."""
    some = (conversation.messages[index] for index in (1, count - 2, count - 1))
    sample = tuple((*message.texts, message.call_id, message.reasoning) for message in some)
    return conversation.cache_salt, template, count, hash(sample)
