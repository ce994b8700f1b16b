"""The suite's own plug-in against failures that depend on when garbage is collected."""

import subprocess
import sys

import pytest

from tests.support.shell import CHECKOUT

TESTS = """
import gc, os, pytest

gc.disable()
kept = []

def leak():
    cycle = [open(os.devnull)]
    cycle.append(cycle)
    return cycle

def test_careless():
    leak()
    kept.append(leak())

@pytest.mark.filterwarnings("error")
def test_strict():
    kept.clear()
    gc.collect()
"""


@pytest.mark.parametrize(("options", "failed"), [([], True), (["-p", "tests.support.garbage"], False)])
def test_a_strict_test_is_not_failed_by_the_files_that_another_left_open(tmp_path, options, failed):
    (tmp_path / "test_two.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options, tmp_path]
    out = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    assert ("1 failed, 1 passed" if failed else "2 passed") in out
