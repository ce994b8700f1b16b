import pytest


@pytest.fixture(params=["ppo", "impala"])
def algo(request):
    return request.param
