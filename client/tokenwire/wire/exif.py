"""Which way up a photo is meant to be shown."""

from typing import Any

ORIENTATION = 0x0112


def orientation_of(picture: Any) -> int:
    """A PIL image's EXIF orientation. As in a viewer, one that cannot be read is upright."""
    try:
        return int(picture.getexif().get(ORIENTATION, 1))
    except Exception:  # Pillow raises many kinds on damaged EXIF.
        return 1
