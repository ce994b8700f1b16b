"""A learner, Valkey, SeaweedFS and two collectors, each in a network namespace of its own."""

import time
from contextlib import closing

import pytest

import mqrl
from mqrl.broker.connection import Broker
from mqrl.broker.versions import current_version
from mqrl.broker.view import read_view
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from mqrl.store import open_store
from tests.deploy.compose import RUN, Compose, passwords
from tests.deploy.containers import Engine
from tests.support.shell import balances, has_learned_cartpole

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PARTITION_S = 20
STORE = "s3://mqrl/runs"


@pytest.fixture
def stack(folder, images, tmp_path, monkeypatch):
    """The test itself looks on from Valkey's host, which it reaches even in a partition."""
    with Engine(tmp_path / "hosts") as engine:
        stack = Compose(folder, engine, images)
        stack.up("valkey", "bucket").ends()
        stack.await_health("valkey")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{stack.containers['seaweedfs'].host.address}:8333")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", passwords(folder)["S3_ACCESS_KEY"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", passwords(folder)["S3_SECRET_KEY"])
        with engine.network.inside(stack.containers["valkey"].host):
            yield stack


def test_cartpole_is_solved_after_a_partition_that_starts_at_the_first_version(stack):
    stack.run("init", "init", "run.toml", "--target-return", "475").ends()
    objects, record = open_run(open_store(STORE), RUN)
    url = passwords(stack.folder)["VIEWER_REDIS"].replace("@valkey:", "@127.0.0.1:")
    collectors = [stack.run("collector", "collector") for _ in range(2)]
    for collector in collectors:
        collector.until(lambda c=collector: c.get(9100, "/readyz")[0] == 200, "readiness")
    learner = stack.run("learner", "learner")

    with closing(Broker(url, RUN, record.id)) as broker:
        # Version 0 is only the untrained weights. By version 1, credits and segments are under way.
        learner.until(lambda: (now := current_version(broker)) and now.number >= 1, "the first version")
        with stack.engine.network.partition():
            time.sleep(1)  # for what was already on its way
            early = read_view(broker)
            time.sleep(PARTITION_S - 1)
            late = read_view(broker)
        assert (early.tally, early.version) == (late.tally, late.version), "something crossed the partition"
        assert (late.workers, late.has_learner) == ({}, False)
        for role in (learner, *collectors):
            role.ends()
            assert "Cannot use Redis" in role.log
        status = read_status(objects, record, broker)

    print(f"Cut at version {late.version.number}, after {late.tally['produced']} steps. At last: {status}")
    assert (status["state"], status["return_mean"] >= 475) == ("finished", True)
    assert 0 < late.tally["produced"] < status["steps"]["consumed"] / 2, "most is learned afterwards"
    assert balances(status)
    assert (status["steps"]["lost"], status["steps"]["quarantined"]) == (0, 0)
    assert has_learned_cartpole(mqrl.load(RUN, store=STORE))
