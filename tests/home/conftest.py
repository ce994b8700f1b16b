import functools

import pytest

import mqrl
from tests.home.runs import EXAMPLES, command


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functools.partial(command, capfd)


@pytest.fixture(scope="session")
def docking(tmp_path_factory):
    """A store with the docking example, trained and then resumed. Tests only read it."""
    store = tmp_path_factory.mktemp("docking")
    # The evaluator yields the CPU to everything else, so on a loaded machine it would only be waited for.
    settings = {"eval.enabled": False, "staleness.lockstep": True, "collector.envs": 32}
    for steps in (20_000, 50_000):
        options = {"steps": steps, "collectors": 1, "settings": settings, "quiet": True}
        mqrl.train(EXAMPLES / "docking.toml", run="docking", store=store, **options)
    return store
