import pytest


@pytest.fixture(params=["ppo", "impala"])
def algo(request):
    return request.param


@pytest.fixture(params=["dqn", "rainbow", "ddpg", "td3", "sac"])
def replay_algo(request):
    return request.param
