"""A pytest plug-in that keeps one test's garbage from being collected during another.

An unclosed file warns when it is collected, which would fail whichever test then treats warnings as errors.
"""

import gc

import pytest


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the test's own filters of warnings
def pytest_runtest_protocol():
    gc.collect()
    gc.freeze()  # what is older than this test is not looked at again, which also keeps collections short
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests leaves little garbage, and looking for it would take seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
