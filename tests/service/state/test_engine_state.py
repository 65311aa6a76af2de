"""No order of changes lets the engine generate on weights that are not whole."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenwire import InternalError
from tokenwire_server.service.state.engine_state import EngineState, Flow, Weights

FROZEN = EngineState(flow=Flow.FROZEN)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*Flow, *Flow, *Weights]), max_size=30))
def test_an_open_engine_has_whole_weights_and_a_closed_one_says_why(changes):
    state = FROZEN
    for change in changes:
        with suppress(InternalError):
            change_state = state.with_flow if isinstance(change, Flow) else state.with_weights
            state = change_state(change)
        is_open = state.flow is Flow.OPEN
        assert is_open == (not state.pause_reason)
        assert not is_open or (state.weights, state.failure) == (Weights.WHOLE, "")


def test_only_an_update_that_ends_clears_a_failure():
    failed = FROZEN.with_weights(Weights.LOADING).with_weights(Weights.FAILED, "no disk")
    with pytest.raises(InternalError):
        failed.with_weights(Weights.WHOLE)
    loading = failed.with_weights(Weights.LOADING)
    assert loading.failure.endswith("no disk")
    assert loading.with_weights(Weights.WHOLE) == FROZEN
