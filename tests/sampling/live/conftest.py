import pytest


@pytest.fixture(autouse=True)
def short_lanes(monkeypatch):
    """So that a short run moves its rows to the store, and outgrows its leaves, many times."""
    monkeypatch.setattr("replaystore.recording.lanes._MIN_ROWS", 8)
    monkeypatch.setattr("replaystore.recording.lanes._MAX_ROWS", 8)
    monkeypatch.setattr("replaystore.sampling.live.priorities._MIN_LEAVES", 2)
