"""Models from the Hugging Face hub, at the commit that Tokenwire takes."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download


@cache
def commit_of(name: str) -> str:
    """Libraries and peers are given this, since a mirror may name a commit that it cannot list."""
    return Path(hf_hub_download(name, "config.json")).parent.name


def snapshot(name: str, patterns: Sequence[str], without: Sequence[str] = ()) -> Path:
    folder = snapshot_download(
        name, revision=commit_of(name), allow_patterns=[*patterns], ignore_patterns=[*without]
    )
    return Path(folder)
