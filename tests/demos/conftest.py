import pytest


@pytest.fixture
def brief_cloning(monkeypatch):
    """For tests that do not ask how well the clone plays."""
    monkeypatch.setattr("mqrl.training.imitation.MOST_STEPS", 4)


@pytest.fixture
def minari(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return minari
