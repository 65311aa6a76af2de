"""How often a serving process collects garbage."""

import gc


def collect_rarely() -> None:
    """Call it before torch or vLLM is imported.

    At Python's thresholds, those imports spend much of their time in collections that find next
    to nothing. Streams leave few cycles to collect either.
    """
    gc.set_threshold(50_000, 20, 20)
