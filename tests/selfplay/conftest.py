import pytest


@pytest.fixture(autouse=True)
def _champions_are_seen_at_once(monkeypatch):
    monkeypatch.setattr("mqrl.run.stored.champions.LOOK_EVERY_S", 0.0)
