import sys

import pytest

from tests.deploy.compose import RUN, fresh_copy, make_secrets
from tests.deploy.images import build, require_sandbox
from tests.deploy.network import Network


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("Namespaces need Linux.")
    with Network():  # skips before the build, where there can be none
        require_sandbox()
    return {
        target: build(target, tmp_path_factory.mktemp(target), borrow_packages=target == "learner")
        for target in ("collector", "learner")
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """deploy/, with its secrets made."""
    copy = fresh_copy(tmp_path_factory.mktemp("checkout"))
    made = make_secrets(copy, RUN, "--gateway")
    assert made.returncode == 0, made.stderr
    return copy
