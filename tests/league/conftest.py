import pytest

from tests.league.arena import Arena


@pytest.fixture
def arena(tmp_path_factory):
    return lambda *arguments, **settings: Arena(tmp_path_factory.mktemp("arena"), *arguments, **settings)
