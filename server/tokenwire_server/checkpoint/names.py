"""What a tensor's or a module's name says about it."""

import re

from tokenwire_server.checkpoint.resolve import Checkpoint

# Each release of transformers nests a model's parts under other names.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|backbone)\.)+")
_VISION = re.compile(r"vision|visual|multi_modal_projector|connector")
_COMPUTED = (".inv_freq", ".position_ids", ".attn.bias", ".attn.masked_bias")


def split_wrappers(name: str) -> tuple[str, str]:
    """The wrappers at the start of a name, and the rest."""
    rest = _WRAPPERS.sub("", name)
    return name.removesuffix(rest), rest


def is_for_vision(name: str) -> bool:
    return bool(_VISION.search(name))


def is_computed(name: str) -> bool:
    """Older checkpoints store such a tensor, but no model reads it."""
    return name.endswith(_COMPUTED)


def is_for_drafting(name: str, checkpoint: Checkpoint) -> bool:
    """Layers for multi-token prediction, which only a speculative draft reads."""
    rest, count = split_wrappers(name)[1], checkpoint.setting("num_hidden_layers")
    layer = re.match(r"layers\.(\d+)\.", rest)
    return rest.startswith(("mtp.", "mtp_")) or bool(layer and count and int(layer[1]) >= count)
