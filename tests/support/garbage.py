"""Shows that objects are freed by their last reference. A server seldom collects cycles."""

import gc
from contextlib import contextmanager

from harness.processes import wait_for


@contextmanager
def no_more_of(*kinds):
    """Fails if the block leaves more objects of these classes than there were before it."""

    def count():
        return sum(type(each) in kinds for each in gc.get_objects())

    gc.collect()
    before = count()
    gc.disable()
    try:
        yield
        wait_for(lambda: count() <= before, "the objects to be freed", seconds=10)
    finally:
        gc.enable()
