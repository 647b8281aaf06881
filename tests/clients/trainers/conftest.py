import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    """It is one for the process, and the ranks of a later test would inherit it."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
