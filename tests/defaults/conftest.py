import functools

import pytest

from tests.defaults.loop import Loop


@pytest.fixture
def loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a glitch leaves its file
    return functools.partial(Loop, tmp_path / "runs")
