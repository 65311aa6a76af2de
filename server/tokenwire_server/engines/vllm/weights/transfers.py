"""Keeps track of the tensors that vLLM receives from a trainer, which it does not check itself."""

from collections import defaultdict
from fnmatch import fnmatch
from typing import Any

from tokenwire_server.weights.names import is_for_drafting, is_for_vision, is_never_read
from tokenwire_server.weights.transfers import Shapes, TransferChecker, loaded_together
from tokenwire_server.weights.updates import UpdateChecker

_WHOLE = ("nccl", "ipc")
"""The backends whose every step names its tensors."""
_PATCHING = ("sparse_nccl", "sparse_disk")
"""The backends that send only the values which have changed."""


def obstacle(config: Any, checker: UpdateChecker) -> str:
    if not config.weight_transfer_config:
        return "vLLM was started without --weight-transfer-config"
    if (backend := config.weight_transfer_config.backend) not in (*_WHOLE, *_PATCHING):
        return f"the {backend} backend does not say which tensors came; use nccl or ipc"
    return checker.obstacle if backend in _WHOLE else ""


class ReceivedTensors:
    def __init__(self, config: Any, checker: UpdateChecker, takes_images: bool) -> None:
        preserved, parallel = (
            config.model_config.sleep_preserve_parameter_names,
            config.parallel_config,
        )

        def is_named(name: str) -> bool:
            """The patterns are for vLLM's names, which may lack the start of the files' names."""
            return any(fnmatch(f".{name}", f"*.{pattern}") for pattern in preserved)

        # vLLM cannot keep one part of a tensor that it has joined, such as q_proj of qkv_proj.
        replaced = {loaded_together(name) for name in checker.tensors if not is_named(name)}

        def is_unused(name: str) -> bool:
            return (
                is_never_read(name, checker.served)
                or is_for_drafting(name, checker.served)
                or (not takes_images and (is_for_vision(name) or "audio" in name))
                or (is_named(name) and loaded_together(name) not in replaced)
            )

        shapes = {name: entry.shape for name, entry in checker.tensors.items()}
        self._checker = TransferChecker(shapes, checker.is_tied, is_unused)
        self._backend = getattr(config.weight_transfer_config, "backend", "")
        self._ranks_differ = parallel.pipeline_parallel_size > 1 or parallel.enable_expert_parallel
        self._by_rank: defaultdict[int | None, dict[str, tuple[int, ...]]] = defaultdict(dict)
        self._latest: dict[tuple[int | None, int], Shapes] = {}

    @property
    def are_patches(self) -> bool:
        return self._backend in _PATCHING

    def forget_trainer(self) -> None:
        self._latest.clear()

    def begin(self) -> None:
        self._by_rank.clear()

    def add(self, update_info: Any) -> None:
        """Takes a step that vLLM has accepted: one for all ranks, or a list with one for each."""
        steps = enumerate(update_info) if isinstance(update_info, list) else [(None, update_info)]
        for rank, step in steps:
            pairs = zip(step.get("names") or (), step.get("shapes") or (), strict=False)
            shapes: Shapes = {name: tuple(shape) for name, shape in pairs}
            if self._backend == "nccl":  # A step without names repeats its sender's last ones.
                sender = rank, step.get("src", 0)
                shapes = self._latest[sender] = shapes or self._latest.get(sender, {})
            self._by_rank[None if self._ranks_differ else rank].update(shapes)

    def problem(self, were_discarded: bool) -> str:
        if self.are_patches:
            return ""
        shared = self._by_rank[None]
        ranks = [shared | more for rank, more in self._by_rank.items() if rank is not None]
        problems = (self._checker.problem(each, were_discarded) for each in ranks or [shared])
        return next(filter(None, problems), "")
