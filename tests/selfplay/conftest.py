import pytest


@pytest.fixture(autouse=True)
def _champions_are_seen_at_once(monkeypatch):
    monkeypatch.setattr("mqrl.run.stored.champion_cache.LOOK_EVERY_S", 0.0)
