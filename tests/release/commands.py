"""Runs a command with `--json`, and gives its document."""

import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

from mqrl.cli import app
from tests.support.shell import MQRL


def mqrl(*words, status=0, typed=""):
    """From its entry point, in this process, which spares the imports."""
    out, ended = io.TextIOWrapper(io.BytesIO(), write_through=True), 0
    keyboard = io.TextIOWrapper(io.BytesIO(typed.encode()))
    with (
        mock.patch.multiple(sys, argv=["mqrl", *map(str, words), "--json"], stdin=keyboard),
        contextlib.redirect_stdout(out),
    ):
        try:
            app.run()
        except SystemExit as ending:
            ended = ending.code or 0
    assert ended == status, f"mqrl {words} exited with {ended}"
    return json.loads(out.buffer.getvalue() or "null")


def mqrl_process(*words, status=0):
    """For a command that runs roles. Gives its standard error too."""
    done = subprocess.run([MQRL, *map(str, words), "--json"], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout), done.stderr
