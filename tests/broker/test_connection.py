import socket
import traceback
from contextlib import closing
from urllib.parse import quote

import pytest

from mqrl.broker.connection import Broker, Denied, without_secrets
from mqrl.errors import BadInput, MqrlError, Unavailable
from tests.support.servers import HOST, RedisServer, free_port

# Each has the marks 7391 and kqz, to look for in messages.
ODD_PASSWORDS = [
    *(f"7391{odd}kqz" for odd in ("", "@", "/", "#", "?", ":", "%", " ", "[", "&", "é", "://", "@/", "?@")),
    *("kqz?password=7391", "kqz&password=7391", "7391?kqz=1", "[kqz]7391", "kqz\u2100" + "7391"),
]


def check(url):
    with closing(Broker(url, "run", "id", timeout_s=5)) as broker:
        broker.check()


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), args=["--requirepass", "right"]) as server:
        yield server


@pytest.mark.parametrize("password", ODD_PASSWORDS)
def test_any_password_works_once_it_is_percent_encoded(locked, password):
    with locked.client(password="right") as admin:
        admin.execute_command("ACL", "SETUSER", "ann", "reset", "on", f">{password}", "+@all")
    check(f"redis://ann:{quote(password, safe='')}@{HOST}:{locked.port}")
    check(f"redis://{HOST}:{locked.port}?username=ann&password={quote(password, safe='')}")


@pytest.mark.parametrize("password", ODD_PASSWORDS)
@pytest.mark.parametrize("encoded", [True, False])
def test_no_error_shows_a_password(locked, password, encoded, monkeypatch, tmp_path):
    # A password that is mistaken for a host must not be looked up, let alone dialled.
    look_up, closed = socket.getaddrinfo, free_port()

    def only_our_own(host, port, *args):
        assert (host, port) in ((HOST, locked.port), (HOST, closed))
        return look_up(host, port, *args)

    monkeypatch.setattr(socket, "getaddrinfo", only_our_own)
    secret = quote(password, safe="") if encoded else password
    for place in (f"{HOST}:{locked.port}", f"{HOST}:{closed}"):
        for url in (
            f"redis://:{secret}@{place}",
            f"redis://ann:{secret}x@{place}/0",
            f"redis://{place}?password={secret}",
            f"redis://:{secret}@{place}?no_such_option=1",
            f"rediss://:{secret}@{HOST}:{closed}",
            f"http://:{secret}@{place}",
            f":{secret}@{place}",
            f"unix://:{secret}@{tmp_path}/absent",
            f"redis+sentinel://:{secret}@{place}/main?sentinel_password={secret}",
            f"redis+sentinel://:{secret}@{place}",
        ):
            with pytest.raises(MqrlError) as caught:
                check(url)
            shown = "".join(traceback.format_exception(caught.value))
            shown = shown.replace(str(locked.port), "").replace(str(closed), "")
            assert "kqz" not in shown, url
            assert "7391" not in shown, url


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://ann:secret@db.example:6380/2?ssl=1", "redis://db.example:6380/2"),
        ("redis://[::1]:6379", "redis://[::1]:6379"),
        ("unix:///tmp/my runs/redis.sock?password=secret", "unix:///tmp/my runs/redis.sock"),
        ("redis+sentinel://:secret@a:1,b:2/main", "redis+sentinel://a:1,b:2/main"),
        ("redis://ann:secret", "redis://..."),
        ("localhost:6379", "localhost:6379"),
    ],
)
def test_an_address_is_shown_without_its_login(url, shown):
    assert without_secrets(url) == shown


def test_each_failure_names_its_fix(locked):
    with pytest.raises(Unavailable, match=f"{HOST}:{locked.port}.*Check the user and password"):
        check(f"redis://:wrong@{HOST}:{locked.port}")
    with pytest.raises(Unavailable, match="Check the user and password"):
        check(locked.url)
    with pytest.raises(Unavailable, match="Check that it is running"):
        check(f"redis://{HOST}:{free_port()}")
    with pytest.raises(BadInput, match="Write redis://HOST:PORT"):
        check(f"{HOST}:{locked.port}")


def test_an_evicting_policy_is_refused_where_the_server_will_tell(binary, tmp_path):
    with RedisServer(tmp_path, binary) as server, server.client() as admin:
        admin.config_set("maxmemory-policy", "volatile-lru")
        check(server.url)
        admin.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(MqrlError, match="allkeys-lru.*CONFIG SET maxmemory-policy noeviction"):
            check(server.url)
        admin.execute_command("ACL", "SETUSER", "default", "-info")
        check(server.url)


def test_a_replica_is_not_blamed_on_the_acl(redis_server):
    with (
        redis_server.client() as admin,
        closing(Broker(redis_server.url, "run", "id", 5, "learner")) as broker,
        socket.create_server((HOST, 0)) as primary,
    ):
        admin.replicaof(*primary.getsockname())
        for write in (broker.check, lambda: broker.script("flag", "full", 1)):
            with pytest.raises(Unavailable, match="It is a replica"):
                write()


def test_the_url_sets_the_time_out_and_its_error_says_so(redis_server):
    def block(options):
        with closing(Broker(redis_server.url + options, "run", "id", timeout_s=0.05)) as broker:
            return broker.command("XREAD", "BLOCK", 500, "STREAMS", "nothing", "$")

    with pytest.raises(Unavailable, match=r"add \?socket_timeout=SECONDS"):
        block("")
    assert not block("?socket_timeout=60")


@pytest.mark.parametrize("role", ["learner", "collector"])
def test_a_refusal_is_final_only_until_the_role_has_been_served(redis_server, role):
    with redis_server.client() as admin, closing(Broker(redis_server.url, "run", "id", 5, role)) as broker:
        admin.set(broker.keys["tally"], "no hash")
        with pytest.raises(Denied, match="Delete that key"):
            broker.script("flag", "full", 1)
        admin.delete(broker.keys["tally"])
        broker.check() if role == "learner" else broker.script("flag", "full", 1)
        admin.execute_command("ACL", "SETUSER", "default", "-hset")
        with pytest.raises(Unavailable, match="users.acl"):
            broker.script("flag", "full", 1)
