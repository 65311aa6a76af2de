"""Views: folders of links that show a library only some of a model's files, or repaired ones."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from tokenwire_server.checkpoint.files import is_plain_utf8, read_text

_views: list[Path] = []


def view_of(folder: Path, hidden: Collection[str], rewritten: Mapping[str, str | Path]) -> Path:
    """A temporary folder of links to `folder`'s entries, for libraries that read it themselves.

    `rewritten` has, for some entries, the text or the other folder that takes their place.
    """
    view = Path(tempfile.mkdtemp(prefix="tokenwire-"))
    _views.append(view)
    for entry in folder.iterdir():
        if isinstance(content := rewritten.get(entry.name, entry.absolute()), str):
            (view / entry.name).write_text(content, encoding="utf-8")
        elif entry.name not in hidden:
            (view / entry.name).symlink_to(content)
    return view


@atexit.register
def remove_views() -> None:
    while _views:
        shutil.rmtree(_views.pop(), ignore_errors=True)


def plain_utf8(path: Path) -> Path:
    """The file itself, or a copy without its byte order mark if it is JSON that has one."""
    if path.suffix != ".json" or is_plain_utf8(path):
        return path
    return view_of(path.parent, (), {path.name: read_text(path)}) / path.name


def clean_folder(folder: Path, main: tuple[Path, str] | None = None) -> Path:
    """The folder with its JSON as plain UTF-8. `main` is a tokenizer file and its new name."""
    not_plain = [
        path for path in folder.glob("*.json") if path.is_file() and not is_plain_utf8(path)
    ]
    rewritten = {path.name: read_text(path) for path in not_plain}
    if main is None or main[0].name == main[1]:
        return view_of(folder, (), rewritten) if rewritten else folder
    other_tokenizers = {
        main[1],
        *(p.name for pattern in ("*tekken*.json", "*.model*") for p in folder.glob(pattern)),
    }
    view = view_of(
        folder,
        other_tokenizers,
        {k: text for k, text in rewritten.items() if k not in other_tokenizers},
    )
    (view / main[1]).symlink_to(plain_utf8(main[0]))
    return view


def is_view(folder: Path) -> bool:
    return folder in _views


def lasting_copy(view: Path, root: Path) -> Path:
    """A copy of a view under `root`, whose name is the same whenever its content is.

    Unlike the view, it outlives the process. Raises OSError if it cannot be written.
    """
    entries = {entry.name: _link_or_bytes(entry, root) for entry in sorted(view.iterdir())}
    target = root / hashlib.sha256(repr(entries).encode()).hexdigest()[:32]
    if target.is_dir():
        return target
    root.mkdir(parents=True, exist_ok=True)
    # Several servers may start at once, so the folder appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        (staged := Path(scratch) / "view").mkdir()
        for name, content in entries.items():
            if isinstance(content, Path):
                (staged / name).symlink_to(content)
            else:
                (staged / name).write_bytes(content)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise
    return target


def _link_or_bytes(entry: Path, root: Path) -> Path | bytes:
    """The lasting file that an entry links to, or its content if it exists only in a view."""
    while is_view(entry.parent):
        if not entry.is_symlink():
            return entry.read_bytes()
        entry = entry.readlink()
    return lasting_copy(entry, root) if is_view(entry) else entry
