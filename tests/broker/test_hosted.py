"""The limits and habits of the Redis services that people rent."""

from contextlib import closing

import numpy as np
import pytest
import redis

from mqrl import errors
from mqrl.broker.connection import Broker, TooLarge
from mqrl.broker.queue import START, read_entries
from mqrl.errors import MqrlError, Unavailable
from mqrl.run.retry import Retrier
from tests.support.rig import Recorder
from tests.support.servers import HOST, Proxy, RedisServer, wait_until

LIMITS = ["--proto-max-bulk-len", "--client-query-buffer-limit"]


def connect(url, run="run", role="learner"):
    return closing(Broker(url, run, "id", 5, role))


def retried(action):
    return Retrier().retry("Redis", action)


def test_a_server_without_config_serves_a_run_and_gets_advice_that_needs_none(new_rig, tmp_path):
    without = ["--rename-command", "CONFIG", ""]
    with RedisServer(tmp_path, args=without) as server:
        rig = new_rig(url=server.url)
        learner = rig.learner()
        rig.sender().train(1)
        learner.stop()
    with (
        RedisServer(tmp_path, args=["--maxmemory-policy", "allkeys-lru", *without]) as server,
        connect(server.url) as broker,
        pytest.raises(MqrlError, match="noeviction.*ElastiCache in its parameter group"),
    ):
        broker.check()


def test_version_6_is_refused_with_what_to_rent_instead(redis_url, monkeypatch):
    monkeypatch.setattr(redis.Redis, "info", lambda *_: {"redis_version": "6.0.14"})
    with connect(redis_url) as broker, pytest.raises(MqrlError, match="is 6.0.14.*take Azure Managed Redis"):
        retried(broker.check)


@pytest.mark.parametrize(
    ("args", "database", "fix"),
    [
        (["--rename-command", "EVALSHA", ""], 0, "needs streams and Lua scripts"),
        (["--databases", "1"], 3, "Take the database's number off"),
        (["--sentinel"], 0, r"Write redis\+sentinel://"),
    ],
)
def test_a_permanent_refusal_ends_the_retries_and_names_its_fix(binary, tmp_path, args, database, fix):
    with (
        RedisServer(tmp_path, binary, args) as server,
        connect(f"redis://{HOST}:{server.port}/{database}") as broker,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(errors, "RETRY_REVOKED_S", 0.05)
        with pytest.raises(MqrlError, match=fix) as caught:
            retried(lambda: (broker.check(), broker.script("flag", "full", 1)))
    assert not isinstance(caught.value, Unavailable)


def test_a_server_that_is_up_but_cannot_write_for_now_is_an_outage(redis_server):
    with redis_server.client() as admin, connect(redis_server.url) as broker:
        admin.config_set("min-replicas-to-write", 1)
        with pytest.raises(Unavailable, match="NOREPLICAS.*It is running") as caught:
            broker.check()
    assert type(caught.value) is Unavailable


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("size", [1_100_000, 20_000_000])
def test_a_request_over_the_limit_is_not_retried_for_ever(binary, tmp_path, limit, size):
    with (
        RedisServer(tmp_path, binary, [limit, "1mb"]) as server,
        connect(server.url) as broker,
        pytest.raises(TooLarge, match=f"{size / 1e6:.1f} MB.*queue.inline_mb and publish.cache_mb"),
    ):
        retried(lambda: broker.script("flag", "full", memoryview(bytes(size))))


def test_an_outage_is_not_blamed_on_the_size_of_a_request(redis_server):
    with Proxy(redis_server.port) as link, connect(f"redis://{HOST}:{link.port}") as broker:
        link.cut()
        for _ in range(10):
            with pytest.raises(Unavailable, match="Check that it is running"):
                broker.script("flag", "full", memoryview(bytes(2_000_000)))


def test_versions_over_the_limit_go_through_the_store(new_rig, tmp_path, caplog):
    class Large(Recorder):
        def weights(self):
            weights = super().weights()
            return {**weights, "rest": {**weights["rest"], "bulk": np.zeros(500_000, np.float32)}}

    with RedisServer(tmp_path, args=[LIMITS[0], "1mb"]) as server:
        rig = new_rig(url=server.url)
        learner = rig.learner(Large())
        rig.sender().train(2)
        wait_until(lambda: rig.version().update == 2)
        assert rig.fetch(rig.version(), "rest")["updates"] == 2
        learner.stop()
    assert caplog.text.count("sends its versions through the store") == 1


def test_segments_over_the_limit_go_through_the_store_and_count_once(new_rig, tmp_path, caplog):
    steps = 2048 * 32
    sizes = {"collector.envs": 2048, "collector.segment_steps": 32, "algo.batch_steps": steps}
    with RedisServer(tmp_path, args=[LIMITS[0], "1mb"]) as server:
        rig = new_rig({**sizes, "collector.vector": "native", "stop.steps": 2 * steps}, server.url)
        for worker in (rig.learner(), rig.collector()):
            worker.join()
        status = rig.wait_for(state="finished", lost=0, quarantined=0)
    assert status["steps"]["consumed"] >= 2 * steps
    assert caplog.text.count("sends such segments through the store") == 1


def test_a_reply_over_the_limit_is_asked_for_in_smaller_pieces(redis_server, monkeypatch):
    with connect(redis_server.url) as broker:
        ids = [broker.command("XADD", broker.keys["stream"], "*", "data", n).decode() for n in range(6)]
        call = broker._router.call

        def as_upstash(*words):
            if words[0] == "XREAD" and words[2] > 4:
                raise redis.ResponseError(
                    "max request size exceeded. Limit: 10485760 bytes, Actual: 12582912"
                )
            return call(*words)

        monkeypatch.setattr(broker._router, "call", as_upstash)
        assert [entry.id for entry in read_entries(broker, START, 16)] == ids[:4]
