"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import logging
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Address(NamedTuple):
    """A model as any machine can ask for it: a hub name with its commit, or a folder."""

    name: str
    revision: str | None = None


class Folder:
    """`files` are paths relative to the folder, one level of subfolders included."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.address = Address(str(self._path))
        entries = [*path.glob("*"), *path.glob("[!.]*/*")]
        self.files = frozenset(e.relative_to(path).as_posix() for e in entries if e.is_file())

    def fetch(self, names: Collection[str]) -> Path:
        return self._path

    def describe_missing(self, name: str) -> str:
        path = self._path / name
        if path.is_dir():
            return f"{path} is a folder, not a file"
        if path.is_symlink():
            return f"{path} is a broken link"
        return f"{self._path} has no {name}"


class Repository:
    def __init__(self, name: str, commit: str | None, files: Collection[str]) -> None:
        self._name = name
        self._commit = commit
        self.address = Address(name, commit)
        self.files = frozenset(files)

    def fetch(self, names: Collection[str]) -> Path:
        """Downloads the files that the cache lacks, showing progress, and returns their folder."""
        from huggingface_hub import hf_hub_download

        if not names:
            raise StartupError(f"{self._name} has no model or tokenizer files.")
        ordered = sorted(names)
        try:
            with ThreadPoolExecutor(4) as pool:
                download = partial(hf_hub_download, self._name, revision=self._commit)
                paths = list(pool.map(download, ordered))
        except Exception as error:
            raise StartupError(f"Cannot download {self._name}: {one_line(error)}") from None
        return Path(str(paths[0])).parents[ordered[0].count("/")]

    def describe_missing(self, name: str) -> str:
        return f"{self._name} has no {name}"


Source = Folder | Repository


def open_source(name: str, revision: str | None) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StartupError(f"--revision is for hub models, and {name} is a folder.")
        return Folder(path)
    if path.exists():
        raise StartupError(f"{name} is a file. Give its folder: '{path.parent}'.")
    if not _HUB_NAME.fullmatch(name):
        raise StartupError(f"There is no folder {name}.")
    return _open_repository(name, revision)


def _model_info(name: str, revision: str | None) -> Any:
    """Describes the commit that a download of the model's config would come from.

    A caching mirror may name a newer commit than it holds. vLLM cannot list that one, and stops.
    """
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    info = HfApi().model_info(name, revision=revision, timeout=10)
    if any(file.rfilename == "config.json" for file in info.siblings or ()):
        url = hf_hub_url(name, "config.json", revision=revision)
        served = get_hf_file_metadata(url, timeout=10)
        if served.commit_hash != info.sha:
            return HfApi().model_info(name, revision=served.commit_hash, timeout=10)
    return info


def _open_repository(name: str, revision: str | None) -> Source:
    from huggingface_hub import constants
    from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

    cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    reference = cache / "refs" / (revision or "main")
    try:
        info = _model_info(name, revision)
    except RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}. Check --revision.") from None
    except Exception as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        commit = reference.read_text().strip() if reference.is_file() else revision
        if commit and (snapshot := cache / "snapshots" / commit).is_dir():
            log.warning("The hub did not answer for %s; using the files in its cache", name)
            return Folder(snapshot)
        if status in (401, 403, 404):
            raise StartupError(
                f"{name} is neither a folder nor a model that the Hugging Face hub will serve "
                f"(HTTP {status}). Check the name; a private or gated model needs HF_TOKEN."
            ) from None
        raise StartupError(
            f"{name} is not a folder, and the Hugging Face hub did not answer: {one_line(error)}"
        ) from None
    # Downloading by commit keeps all files of one version, but leaves the cache without the
    # reference that a later start needs if the hub is out of reach.
    if info.sha and info.sha != revision:
        with suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(info.sha)
    return Repository(name, info.sha, [sibling.rfilename for sibling in info.siblings or ()])
