"""Checks that the tensors which a trainer has sent are all of the served model's."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from math import prod

from tokenwire_server.weights.names import split_wrappers

Shapes = Mapping[str, tuple[int, ...]]

_HEADS = ("lm_head.weight", "output.weight", "embed_out.weight")
# transformers keeps these as buffers, and a trainer sends only its parameters.
_ROUTING_BIASES = (".e_score_correction_bias", ".expert_bias", ".tid2eid")
_CONSTANTS = re.compile(
    r"\.([qkv]_scale|prob_scale|layer_scalar|std_bias|std_scale|(in|out)put_(min|max)"
    r"|running_(mean|var)|num_batches_tracked|\w*heads?_(vocab_sizes|offsets))$"
)
_JOINED = re.compile(r"proj|^(w\d|w[qkv]\w*|query|key|value)$")


class TransferChecker:
    def __init__(self, served: Shapes, is_tied: bool, is_unused: Callable[[str], bool]) -> None:
        """`is_unused` says by its name that the engine needs no new value for a tensor."""
        self._is_tied = is_tied or not any(split_wrappers(name)[1] in _HEADS for name in served)
        self._is_unused = is_unused
        self._served = served

    def problem(self, sent: Shapes, were_discarded: bool) -> str:
        """What is wrong, or an empty string. Discarded weights need their routing biases too."""
        needed, given = (
            self._required_tensors(each, were_discarded) for each in (self._served, sent)
        )
        for name in sorted(needed.keys() & given.keys()):
            if prod(needed[name]) != prod(given[name]):  # Stacked experts may be transposed.
                return f"{name} has the shape {given[name]}, and the model's is {needed[name]}"
        # A trainer may rename tensors or stack experts, so the rest is compared by its size.
        absent = sorted(needed.keys() - given.keys())
        expected, arrived = Counter[str](), Counter[str]()
        for name in absent:
            expected[_group_of(name)] += prod(needed[name])
        for name in given.keys() - needed.keys():
            arrived[_group_of(name)] += prod(given[name])
        lacking = [name for name in absent if expected[_group_of(name)] != arrived[_group_of(name)]]
        if not lacking:
            return ""
        if arrived[group := _group_of(lacking[0])]:
            return (
                f"{lacking[0]} and the tensors beside it have {expected[group]} values, and "
                f"{arrived[group]} came under other names"
            )
        return f"it lacks {len(lacking)} of the model's tensors: {lacking[0]}"

    def _required_tensors(self, tensors: Shapes, with_routing_biases: bool) -> Shapes:
        """The tensors that must come, by their names without wrappers."""
        return {
            split_wrappers(name)[1]: shape
            for name, shape in tensors.items()
            if not (_CONSTANTS.search(name) or self._is_unused(name))
            and not (self._is_tied and split_wrappers(name)[1] in _HEADS)
            and (with_routing_biases or not name.endswith(_ROUTING_BIASES))
        }


def loaded_together(name: str) -> str:
    """A key that is the same for the tensors which an engine may join into one, or load at once."""
    name = split_wrappers(name)[1]
    if name.endswith(_ROUTING_BIASES):
        return name
    if experts := re.match(r".*\.experts(?=\.)", name):
        return experts[0]
    module = name.rpartition(".")[0] or name
    parent, _, last = module.rpartition(".")
    return parent if parent and _JOINED.search(last) else module


def _group_of(name: str) -> str:
    """A key that renaming does not change: the tensor's layer, and whether it is a routing bias."""
    layer = re.search(r"\.(\d+)\.", name)
    return (layer[1] if layer else "") + " bias" * name.endswith(_ROUTING_BIASES)
