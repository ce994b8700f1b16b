import io
import json
import sys
from typing import NamedTuple

import pytest

from mqrl.cli import app
from tests.run.rig import rigs


class Result(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def new_rig(redis_url, tmp_path_factory, monkeypatch):
    """Commands find the last one made."""
    with rigs(tmp_path_factory, monkeypatch) as make:

        def new_rig(settings=None):
            rig = make(redis_url, settings)
            monkeypatch.setenv("MQRL_STORE", rig.objects.store.url)
            monkeypatch.setenv("MQRL_REDIS", redis_url)
            return rig

        yield new_rig


@pytest.fixture
def mqrl(capsys, monkeypatch):
    """Runs a command in this process, from its entry point."""
    monkeypatch.setattr(app.atexit, "register", lambda _: None)

    def run(*words, status=0, typed=""):
        monkeypatch.setattr(sys, "argv", ["mqrl", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", Keyboard(typed))
        capsys.readouterr()
        try:
            code = app.run()
        except SystemExit as ending:
            code = ending.code
        result = Result(*capsys.readouterr())
        assert (code or 0) == status, result
        return result

    return run
