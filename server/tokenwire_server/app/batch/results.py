"""The output file, which is also the only record of what has been done.

Results are appended as they come, so a crash loses none, and are put in order at the end. Where
each one lies is kept in a temporary database, so memory does not grow with the file.
"""

import codecs
import fcntl
import os
import shutil
import sqlite3
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from tokenwire_server.app.batch.lines import Line
from tokenwire_server.startup import StartupError

_START_OF_A_RESULT = b'{"id":"batch_req_'


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: object


class Results:
    def __init__(self, path: Path) -> None:
        self._name = path
        self._path = path.resolve()
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a plain file, as it is read to resume the batch.")
        self._file = self._locked(self._path, "a+b")
        self._index = sqlite3.connect("")
        self._index.execute(
            "CREATE TABLE results (custom_id TEXT UNIQUE, id, line INTEGER UNIQUE, start, size)"
        )
        self._has_leftovers = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._index.close()

    def read_earlier(self) -> None:
        """Notes what earlier runs have answered. What failed in them is to be tried again."""
        self._file.seek(start := 0)
        for number, text in enumerate(self._file, 1):
            result = self._parsed(text, number)
            if result and result.error is None:
                row = result.custom_id, result.id, start, len(text)
                self._index.execute("INSERT OR IGNORE INTO results VALUES (?, ?, NULL, ?, ?)", row)
            self._has_leftovers |= not (result and result.error is None and text.endswith(b"\n"))
            start += len(text)

    def expect(self, line: Line) -> bool:
        """Call it for each line of the input, in order. Says whether the line has been answered."""
        row = self._index.execute(
            "SELECT id, line FROM results WHERE custom_id = ?", [line.custom_id]
        ).fetchone()
        if row and row[1] is None:
            if row[0] != line.result_id:
                raise StartupError(
                    f"{self._name} has the answer to another request with the custom_id of line "
                    f"{line.number}. Give a new output file, or remove that result from it."
                )
            query = "UPDATE results SET line = ? WHERE custom_id = ?"
            self._index.execute(query, [line.number, line.custom_id])
            return True
        values = None if row else line.custom_id, line.number
        self._index.execute("INSERT INTO results (custom_id, line) VALUES (?, ?)", values)
        return False

    def drop_leftovers(self) -> None:
        """Removes earlier errors, and a last line that a crash has cut."""
        if self._has_leftovers:
            self.put_in_order()

    def count_others(self) -> int:
        """The results that no line of this input asks for."""
        query = "SELECT count(*) FROM results WHERE line IS NULL"
        return int(self._index.execute(query).fetchone()[0])

    def was_expected(self, line: Line) -> bool:
        """False if the input has changed since `expect` saw it."""
        query = "SELECT custom_id FROM results WHERE line = ?"
        if not (row := self._index.execute(query, [line.number]).fetchone()):
            return False
        is_repetition = row[0] is None and self.first_line_with(line.custom_id)
        return bool(row[0] == line.custom_id or is_repetition)

    def has(self, line: Line) -> bool:
        query = "SELECT 1 FROM results WHERE line = ? AND size"
        return bool(self._index.execute(query, [line.number]).fetchone())

    def first_line_with(self, custom_id: str | None) -> int | None:
        query = "SELECT line FROM results WHERE custom_id = ?"
        row = self._index.execute(query, [custom_id]).fetchone()
        return row[0] if row else None

    def add(self, line: Line, result: Result) -> None:
        text, start = msgspec.json.encode(result) + b"\n", self._file.seek(0, os.SEEK_END)
        self._file.write(text)
        self._file.flush()
        query = "UPDATE results SET start = ?, size = ? WHERE line = ?"
        self._index.execute(query, [start, len(text), line.number])

    def put_in_order(self) -> None:
        """Results that this input does not ask for stay, and come first."""
        draft = self._path.with_name(f".{self._path.name}.sorting")
        new = self._locked(draft, "w+b")
        query = "SELECT rowid, start, size FROM results WHERE size ORDER BY line, rowid"
        try:
            for row, start, size in self._index.execute(query):
                text = _bare(os.pread(self._file.fileno(), size, start)) + b"\n"
                moved = [new.tell(), new.write(text), row]
                self._index.execute("UPDATE results SET start = ?, size = ? WHERE rowid = ?", moved)
            new.flush()
            os.fsync(new)
            shutil.copymode(self._path, draft)
            draft.replace(self._path)
            new, self._file = self._file, new
        finally:
            draft.unlink(missing_ok=True)
            new.close()

    def _parsed(self, text: bytes, number: int) -> Result | None:
        if not (bare := _bare(text)):
            return None
        try:
            return msgspec.json.decode(bare, type=Result)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            start = bare.rstrip(b"\0")[: len(_START_OF_A_RESULT)]
            if not text.endswith(b"\n") and _START_OF_A_RESULT.startswith(start):
                return None
        raise StartupError(
            f"Line {number} of {self._name} is not the result of a batch. Give a new output file."
        )

    def _locked(self, path: Path, mode: str) -> BinaryIO:
        file: BinaryIO = path.open(mode)  # type: ignore[assignment]
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise StartupError(f"Another batch is writing to {self._name}.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        return file


def _bare(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()
