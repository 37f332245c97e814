import pytest

from temporal_once.testing import trials


@pytest.fixture
def no_pause_before_the_last_trial(monkeypatch):
    monkeypatch.setattr(trials, "_LATER", 0)
