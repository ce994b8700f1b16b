from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mqrl.broker import direct
from mqrl.broker.connection import Broker
from mqrl.errors import Unavailable
from tests.support.servers import RedisServer


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def broker(server):
    with closing(Broker(server.url, "run", "id", timeout_s=1)) as broker:
        yield broker


@pytest.mark.parametrize("size", [0, direct.COPIED_BYTES, direct.COPIED_BYTES + 1])
def test_a_value_arrives_whole_whether_it_is_copied_or_not(broker, size):
    value = (bytes(range(251)) * 2000)[:size]
    broker.command("HSET", "key", "é", memoryview(value), 7, 0.5)
    assert broker.command("HGETALL", "key") == {"é".encode(): value, b"7": b"0.5"}


def test_threads_get_their_own_replies_on_a_few_connections(server, broker):
    words = [b"%d" % n for n in range(400)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda word: broker.command("ECHO", word), words)) == words
    assert broker.command("INFO", "clients")["connected_clients"] <= 5


def test_a_late_reply_is_not_taken_for_the_next_one(server, broker):
    broker.command("PING")
    server.freeze()
    with pytest.raises(Unavailable):
        broker.command("ECHO", "late")
    server.thaw()
    assert broker.command("ECHO", "next") == b"next"


def test_a_restart_goes_unnoticed_by_an_idle_connection(server, broker, monkeypatch):
    monkeypatch.setattr(direct, "TRUSTED_S", 0)
    broker.command("PING")
    server.restart(keep_data=False)
    assert broker.command("ECHO", "again") == b"again"
