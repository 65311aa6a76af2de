"""With this folder on PYTHONPATH, a test's engine starts sooner. Benchmarks do not use it."""

import gc

# At its usual pace, the collector takes a third of the time that importing vLLM does.
gc.set_threshold(200_000, 20, 20)
