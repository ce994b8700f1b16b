import pytest

from tests.run.rig import rigs


@pytest.fixture
def new_rig(redis_url, tmp_path_factory, monkeypatch):
    with rigs(tmp_path_factory, monkeypatch) as make:
        yield lambda settings=None, url=redis_url: make(url, settings)
