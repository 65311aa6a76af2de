"""Reads the turn of a model that was not shown to think, but has the markers for it."""

from collections.abc import Callable

from tokenwire_server.formats.reading.turn import TurnReader
from tokenwire_server.formats.stages import Phase, Stage, ThinkingStage


class GuessedThought:
    """Holds back a thought until it closes. If it never does, the turn has no thought."""

    def __init__(
        self, scout: TurnReader, reader: ThinkingStage, without_thought: Callable[[], Stage]
    ) -> None:
        """`scout` reads ahead, and what it finds goes nowhere."""
        self._scout: TurnReader | None = scout
        self._reader = reader
        self._without_thought = without_thought
        self._held: list[tuple[str, int | None]] = []
        self.was_text = False
        """What had counted as thinking proved to be the answer."""

    @property
    def thinking(self) -> bool:
        return (self._scout or self._reader).thinking

    def feed(self, text: str, token_id: int | None = None) -> None:
        if not (scout := self._scout):
            self._reader.feed(text, token_id)
            return
        self._held.append((text, token_id))
        scout.feed(text, token_id)
        if scout.phase not in (Phase.UNDECIDED, Phase.THINKING):
            self._release(self._reader)

    def finish(self, stopped: bool) -> None:
        self.was_text = bool(self._scout and self._scout.thinking)
        stage = self._without_thought() if self.was_text else self._reader
        self._release(stage)
        stage.finish(stopped)

    def _release(self, stage: Stage) -> None:
        held, self._held, self._scout = self._held, [], None
        for text, token_id in held:
            stage.feed(text, token_id)
