import io
import sys

import pytest

from tests.support.runs import command


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def new_rig(new_rig, redis_url, monkeypatch):
    """Commands find the last one made."""

    def findable(settings=None):
        rig = new_rig(settings)
        monkeypatch.setenv("MQRL_STORE", rig.objects.store.url)
        monkeypatch.setenv("MQRL_REDIS", redis_url)
        return rig

    return findable


@pytest.fixture
def mqrl(capsys, monkeypatch):
    """Runs a command in this process, from its entry point."""

    def run(*words, status=0, typed=""):
        monkeypatch.setattr(sys, "stdin", Keyboard(typed))
        ended = command(capsys, *words)
        assert ended.status == status, ended
        return ended

    return run
