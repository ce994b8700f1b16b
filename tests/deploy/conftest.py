from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.compose import RUN, fresh_copy, make_secrets
from tests.deploy.images import build, require_sandbox
from tests.deploy.network import Network


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    with Network():  # skips before the build, where there can be none
        require_sandbox()
    with ThreadPoolExecutor() as pool:
        builds = {
            name: pool.submit(build, name, tmp_path_factory.mktemp(name), borrow_packages=name == "learner")
            for name in ("collector", "learner")
        }
    return {name: built.result() for name, built in builds.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """deploy/, with its secrets made."""
    copy = fresh_copy(tmp_path_factory.mktemp("checkout"))
    made = make_secrets(copy, RUN, "--gateway")
    assert made.returncode == 0, made.stderr
    return copy
