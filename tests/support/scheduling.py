"""A pytest plug-in that deals the tests out among pytest-xdist's workers."""

import os

import pytest

MOST_WORKERS = 8  # each imports torch, and many tests start several processes more

# Servers of which each worker may as well have its own.
_CHEAP = {"binary", "minio", "moto", "tmp_path_factory"}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two more than there are cores, since many tests mostly wait for processes and timers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + 2, MOST_WORKERS)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that share a server or a trained run on one worker, and starts the long ones first."""
    if not hasattr(config, "workerinput"):
        return
    shared = {item: _shared_fixtures(item) for item in items}
    # A module whose tests use a fixture of the session joins the other modules that use it.
    joined = {item.path: name for item in items for name, scope in shared[item].items() if scope == "session"}
    for item in items:
        if shared[item]:
            item.add_marker(pytest.mark.xdist_group(joined.get(item.path, item.module.__name__)))
    items.sort(
        key=lambda item: (
            not shared[item],
            not item.get_closest_marker("timeout"),
            "shell" not in item.fixturenames,
        )
    )


def _shared_fixtures(item):
    """Returns the scope of each costly fixture that outlives the test, by name."""
    scopes = {name: found[-1].scope for name, found in item._fixtureinfo.name2fixturedefs.items()}
    return {name: scope for name, scope in scopes.items() if scope != "function" and name not in _CHEAP}


def slow_except(cases, *quick):
    """Marks the cases of a costly test as slow, but for those that `make test` should still run."""
    assert all(case in cases for case in quick)
    return [
        case
        if case in quick
        else pytest.param(*case if type(case) is tuple else [case], marks=pytest.mark.slow)
        for case in cases
    ]
