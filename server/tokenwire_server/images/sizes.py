"""An image's size, as a request asks for it, in the terms of the model's own processor.

A request may only lower a setting. The engine has set memory aside for the processor's own, and a
higher one could make a small file into gigabytes of pixels.
"""

from collections.abc import Mapping
from typing import Any

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.conversation import Image

_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_COUNTS = ("max_soft_tokens", "max_patches", "max_tiles", "max_num_patches", "max_image_tokens")
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_LARGEST_EDGE = 1 << 15  # Above it, a processor's "edges" are counts of pixels, as Qwen's are.


def settings_of(processor: Any, overrides: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
    """Takes a transformers processor. Only a size with a longest edge may vary."""
    stated = {**processor.image_processor.to_dict(), **(overrides or {})}
    settings = {name: stated[name] for name in (*_TILING, *_COUNTS) if stated.get(name) is not None}
    size = {edge: value for edge, value in dict(stated.get("size") or {}).items() if value}
    size |= {edge: stated[name] for name, edge in _EDGES.items() if stated.get(name)}
    if "longest_edge" in size:
        settings["size"] = size
        settings |= {name: size[edge] for name, edge in _EDGES.items() if stated.get(name)}
    return settings


def options_for(image: Image, settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: False for name in _TILING if image.is_low_detail and settings.get(name)}
    return options | _checked(
        image.processor_options or {}, settings, f"{image.field}.processor_options"
    )


def _checked(asked: Mapping[str, Any], settings: Mapping[str, Any], field: str) -> dict[str, Any]:
    own_size, options, size = settings.get("size", {}), {}, {}
    most = own_size.get("longest_edge", 0)
    known = {*settings, *(_EDGES if most > _LARGEST_EDGE else ())}
    for name, value in asked.items():
        if value is None:
            continue
        if name not in known:
            problem = (
                f"cannot be set; for this model, {' or '.join(sorted(known)) or 'nothing'} can"
            )
            raise UnsupportedError(problem, field=f"{field}.{name[:40]}")
        if name in _EDGES:
            size[_EDGES[name]] = _lowered(value, most, f"{field}.{name}")
        elif name != "size":
            options[name] = _lowered(value, settings[name], f"{field}.{name}")
        elif isinstance(value, dict) and value.keys() <= own_size.keys():
            size |= {edge: _lowered(value[edge], most, f"{field}.size.{edge}") for edge in value}
        else:
            problem = f"must be an object with {' or '.join(own_size)}"
            raise InvalidRequestError(problem, field=f"{field}.size")
    if size:  # Releases of transformers differ in whether they read half of a size.
        longest = size.get("longest_edge", most)
        options["size"] = {edge: min(value, longest) for edge, value in (own_size | size).items()}
        options |= {
            name: options["size"][edge] for name, edge in _EDGES.items() if name in settings
        }
    return options


def _lowered(value: Any, own: int, field: str) -> Any:
    if isinstance(own, bool):
        if not isinstance(value, bool) or value > own:
            raise InvalidRequestError(f"must be {'true or ' * own}false", field=field)
    elif type(value) is not int or not 1 <= value <= own:
        problem = f"must be an integer from 1 to {own}, which is the server's own setting"
        raise InvalidRequestError(problem, field=field, numbers={"maximum": own})
    return value
