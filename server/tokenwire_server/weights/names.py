"""What a tensor's or a module's name says about it."""

import re

from tokenwire_server.checkpoint.resolve import Checkpoint

# Each release of transformers nests a model's parts under other names.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|backbone)\.)+")
_VISION = re.compile(r"vision|visual|multi_modal_projector|connector")
_COMPUTED = re.compile(
    r"\.(inv_freq|position_ids|(cos|sin)_cached|(attn|attention)\.(bias|masked_bias|causal_mask))$"
)
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def split_wrappers(name: str) -> tuple[str, str]:
    """The wrappers at the start of a name, and the rest."""
    rest = _WRAPPERS.sub("", name)
    return name.removesuffix(rest), rest


def is_for_vision(name: str) -> bool:
    return bool(_VISION.search(name))


def is_never_read(name: str, checkpoint: Checkpoint) -> bool:
    """Some checkpoints store tensors that a model computes, or that it takes from another layer.

    The last layers of Gemma 3n and Gemma 4 use the keys and values of earlier ones.
    """
    shared, count = map(checkpoint.setting, ("num_kv_shared_layers", "num_hidden_layers"))
    if shared and count and (layer := _KEYS_AND_VALUES.match(split_wrappers(name)[1])):
        return int(layer[1]) >= count - shared
    return bool(_COMPUTED.search(name))


def is_for_drafting(name: str, checkpoint: Checkpoint) -> bool:
    """Layers for multi-token prediction, which only a speculative draft reads."""
    rest, count = split_wrappers(name)[1], checkpoint.setting("num_hidden_layers")
    layer = re.match(r"layers\.(\d+)\.", rest)
    return rest.startswith(("mtp.", "mtp_")) or bool(layer and count and int(layer[1]) >= count)
