import pytest

from phalanx.model.fusion.attention.operator import MIN_WORK


@pytest.fixture(autouse=True)
def our_attention_at_any_size(monkeypatch):
    """These tests are of our kernels, to which their tiny inputs would otherwise not be given."""
    for itemsize in MIN_WORK:
        monkeypatch.setitem(MIN_WORK, itemsize, 0)
