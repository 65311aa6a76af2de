"""Finds where each token of a completion starts in its text.

A reply does not say which tokens its text leaves out, and a separate gateway has no tokenizer. So
the tokens' bytes are laid along the text. Special tokens may be missing from it, a space may have
been dropped, a stop string cuts it short, and an echoed prompt is not normalized as its tokens are.
"""

from codecs import utf_8_decode
from collections.abc import Sequence
from os.path import commonprefix
from unicodedata import is_normalized, normalize

_TOKENS_AHEAD = 32  # These decide whether a token that fits the text is really there.
_SLACK = 16  # Characters that a tokenizer may have dropped, or taken as one unknown token.


class TextOffsets:
    """For one choice. A token that starts inside a character has that character's offset."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._text = ""  # What has come since the last call, and what no token has taken yet.
        self._start = 0  # The offset of that text.
        self._position = 0  # In that text.
        self._unfinished = b""  # The first bytes of a character.
        self._unplaced = 0  # The characters of the last tokens that the text lacks.
        self._decomposes = False

    def place_prompt(self, text: str, pieces: Sequence[bytes]) -> list[int]:
        """For a prompt that is echoed as it was typed. It comes before all other text."""
        walk = TextOffsets()
        self._start = len(text)
        if is_normalized("NFKC", text):
            return walk.place(text, pieces, is_last=True)
        walk._decomposes, parts = True, [normalize("NFKD", character) for character in text]
        origins = [index for index, part in enumerate(parts) for _ in part] + [len(text)]
        return [origins[offset] for offset in walk.place("".join(parts), pieces, is_last=True)]

    def place(self, text: str, pieces: Sequence[bytes], is_last: bool) -> list[int]:
        """Takes more text, and the tokens that have no offset yet.

        It gives fewer offsets if a stream holds back the rest's text, as a possible stop string.
        """
        self._start += self._position
        self._text, self._position = self._text[self._position :] + text, 0
        offsets: list[int] = []
        for index in range(len(pieces)):
            if (offset := self._place_one(pieces, index, is_last)) is None:
                break
            offsets.append(self._start + min(offset, len(self._text)))
        return offsets

    def _place_one(self, pieces: Sequence[bytes], index: int, is_last: bool) -> int | None:
        text, start, piece = self._text, self._position, pieces[index]
        shown, unfinished = self._decoded(self._unfinished + piece)
        # Bytes that this token does not continue have become U+FFFD, which comes before it.
        is_broken = bool(self._unfinished and piece) and piece[0] & 0xC0 != 0x80
        after = start + len(shown)
        if not text.startswith(shown, start) or self._is_in_doubt(shown, pieces, index):
            if not is_last and self._may_be_held_back(shown):
                return None
            ahead = b"".join(pieces[index + 1 : index + 1 + _TOKENS_AHEAD])
            if (found := self._find(shown, unfinished, ahead, is_last)) is None:
                self._unplaced += len(shown)
                return start
            start, after = found
        self._position, self._unfinished, self._unplaced = min(after, len(text)), unfinished, 0
        return start + is_broken

    def _is_in_doubt(self, shown: str, pieces: Sequence[bytes], index: int) -> bool:
        """Whether text that spells this token could belong to the next ones."""
        if not self._start + self._position:  # Where a BOS or an added space would be.
            return bool(shown)
        if not _may_be_special(shown) or index + 1 == len(pieces):
            return False
        return self._text.startswith(pieces[index + 1].decode(errors="ignore"), self._position)

    def _may_be_held_back(self, shown: str) -> bool:
        rest = self._text[self._position : self._position + len(shown)]
        return any(
            len(rest) < len(form) and form.startswith(rest) and form[len(rest) :] in stop
            for form in (shown, shown.removeprefix(" "))
            for stop in self._stops
        )

    def _is_cut(self, form: str, rest: str) -> bool:
        """Whether a stop string begins inside the token, where the text ends."""
        lost = form[len(rest) :]
        return form.startswith(rest) and any(
            lost.startswith(stop) or stop.startswith(lost) for stop in self._stops
        )

    def _find(
        self, shown: str, unfinished: bytes, ahead: bytes, is_last: bool
    ) -> tuple[int, int] | None:
        """The token's place, by the reading that agrees with the most text. None if it has none."""
        start, following = self._position, self._decoded(unfinished + ahead)[0]
        text = self._text[start : start + len(shown) + len(following)]

        def agreement(expected: str) -> int:
            return len(commonprefix([expected, text]))  # noqa: RUF071 (these are not paths)

        forms = [
            form
            for form in (shown, shown.removeprefix(" "))
            if text.startswith(form) or (is_last and self._is_cut(form, text))
        ]
        others = self._decoded(self._unfinished + ahead)[0]
        without = max(agreement(others), agreement(others.removeprefix(" ")))
        form = max(forms, key=lambda form: agreement(form + following), default=None)
        if form is not None and (
            not _may_be_special(shown) or agreement(form + following) >= without
        ):
            return start, start + len(form)
        if without:
            return None
        # The tokenizer altered the text here. It goes on where this token and more are found.
        wanted = shown + following[:2]
        end = start + self._unplaced + _SLACK + len(wanted)
        found = self._text.find(wanted, start, end)
        return None if found < 0 else (found, found + len(shown))

    def _decoded(self, data: bytes) -> tuple[str, bytes]:
        text, used = utf_8_decode(data, "replace", False)
        if self._decomposes:
            text = "".join(normalize("NFKD", character) for character in text)
        return text, data[used:]


def _may_be_special(token: str) -> bool:
    return len(token.strip()) > 2
