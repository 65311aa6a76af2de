"""Which releases of vLLM are supported, and where they differ. vLLM must have been imported.

docs/extending.md has the steps for adding a release.
"""

OLDEST, NEWEST = (0, 32), (0, 36)


def release() -> tuple[int, ...]:
    import vllm

    return tuple(vllm.__version_tuple__[:2])


def is_supported_release() -> bool:
    return OLDEST <= release() <= NEWEST


def needs_empty_lora_slot() -> bool:
    """Before 0.35, the CPU code gives a request without an adapter the one in the last slot."""
    return _is_cpu() and release() < (0, 35)


def needs_repacked_heads() -> bool:
    """Before 0.35, the CPU code goes on using a tied output layer's old weights after a reload."""
    return _is_cpu() and release() < (0, 35)


def _is_cpu() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu())
