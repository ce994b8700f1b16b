"""A connection to one run's keys, from a `redis://`, `rediss://`, `unix://` or `redis+sentinel://` URL.

A key is `mqrl:{RUN}:AREA:ID:NAME`, and docs/formats.md says what each holds. The braces are a cluster hash
tag. ID is the random id in the run's record, so two runs that share a name never meet. Collectors write the
area `in` and only read `ctl`.
"""

import functools
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from mqrl.broker.cluster import NOT_A_CLUSTER, Router
from mqrl.broker.shared import through_file
from mqrl.errors import BadInput, MqrlError, NewerFormat, Refused, Unavailable

log = logging.getLogger(__name__)

PROTOCOL = 1  # of the keys' layout; no script touches keys of a later one

_KEYS = {
    "in": "stream absent "  # these two come first, as `prelude.lua` expects
    "tally senders credits expiries turns workers alive slots collectors hosts home members",
    "ctl": "state version cache cached dead drops scale",
}

_LUA = Path(__file__).with_name("lua")
_ADDRESS = re.compile(r"((\[[\w:.%]+\]|[\w.-]+)(:\d+)?(,|(?=/)|$))*(/[\w./%-]*)?")
_NO_PERMISSION = re.compile(r"permission|can't (access|run)|ACL failure", re.IGNORECASE)
_TOO_LARGE = re.compile(r"max (request|single record) size|invalid (multi)?bulk length", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"unknown (\w+ )?command|syntax error|wrong number of arg", re.IGNORECASE)
_MIGRATING = (
    "is moving the run's hash slot to another node, and the run waits for that. If the move was broken "
    "off, finish it with: redis-cli --cluster fix HOST:PORT"
)
_NEEDS_TCP = "is a node of a cluster, whose other nodes a socket cannot reach. Write redis://HOST:PORT."
_NEEDS_7 = (
    "Use 7.0 or later, or Valkey. Azure Cache for Redis stays at 6: on Azure, take Azure Managed Redis."
)

# Redis takes no limit under 1 MB. It hangs up on a request that is over its limit, mostly without a word.
_LARGE_BYTES = 1_000_000
_HANG_UPS = 3  # in a row, on large requests alone, before the size is blamed

_FORMS = "Write redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH or redis+sentinel://HOST:PORT/NAME."


class Deposed(MqrlError):
    """This learner does not hold the lease: another took it, or Redis forgot."""


class OutOfMemory(Unavailable):
    """Redis is at its `maxmemory`."""


class Denied(MqrlError):
    """Redis refuses a role that it has never served, so trying again would not help."""


class TooLarge(MqrlError):
    """A request or its reply is over the server's limit, so only a smaller one can succeed."""


class Broker:
    """Runs commands and scripts on one run's keys, and explains their failures. It is thread-safe.

    It never retries: a failure is `Unavailable`, and every script is safe to repeat. For a `role`, a refusal
    is `Denied` instead, until a call has succeeded on that role's own keys. After that it is `Refused`, which
    is retried for some minutes.
    """

    def __init__(
        self, url: str, run: str, run_id: str, timeout_s: float = 10.0, role: str | None = None
    ) -> None:
        self.address = without_secrets(url)
        self.run_id = run_id
        self.keys = run_keys(run, run_id)
        self._router = Router(url, functools.partial(_open_client, timeout_s=timeout_s), timeout_s)
        self._all_keys = (len(self.keys), *self.keys.values())
        self._two_keys = (2, self.keys["stream"], self.keys["absent"])
        self._may_declare_all = True
        self._role, self._admitted = role, False
        self._hang_ups = 0

    def command(self, *words: Any) -> Any:
        try:
            return self._router.call(*words)
        except (redis.RedisError, OSError) as error:
            raise self._explain(error, words) from None

    def script(self, name: str, *args: Any) -> Any:
        """Runs `lua/NAME.lua` and returns its reply."""
        try:
            reply = self._declare_and_run(name, args)
        except (redis.RedisError, OSError) as error:
            raise self._explain(error, args) from None
        if self._hang_ups and _size(args) >= _LARGE_BYTES:
            self._hang_ups = 0
        self._admitted |= self._role != "learner"  # a collector's user can run a standby's scripts too
        return reply

    def check(self) -> None:
        """Raises unless the server answers and, as far as it will tell, is fit to hold a log."""
        self.command("PING")
        client = self._router.client
        self._require_fit()
        if self._role:
            # A write that changes nothing.
            self.command("HDEL", self.keys["state" if self._role == "learner" else "tally"], "")
            self._admitted = True
            if self._router.client is not client:  # that led to the run's own node of a cluster
                self._require_fit()

    def check_steering(self) -> None:
        """Raises Denied unless this user may give orders. They go to the store first, which has no ACL."""
        try:
            self._router.call("HDEL", self.keys["state"], "")
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ResponseError) and _NO_PERMISSION.search(str(error)):
                raise Denied(
                    f"This user of Redis at {self.address} may not steer the run. Log in as its learner does."
                ) from None
            raise self._explain(error) from None

    def close(self) -> None:
        self._router.close()

    def _declare_and_run(self, name: str, args: Sequence[Any]) -> Any:
        """Runs a script with all of the run's keys declared, or with two where no more are needed or allowed.

        Sharded services ask for all. Redis Cluster needs only the two that `prelude.lua` explains.
        """
        if not (self._may_declare_all and self._router.may_be_sharded()):
            return self._run(name, self._two_keys, args)
        try:
            return self._run(name, self._all_keys, args)
        except redis.exceptions.NoPermissionError:  # declaring a key takes the right to write it
            reply = self._run(name, self._two_keys, args)
            self._may_declare_all = False
            return reply

    def _run(self, name: str, keys: Sequence[Any], args: Sequence[Any]) -> Any:
        source, digest = _script(name)
        try:
            return self._router.call("EVALSHA", digest, *keys, *args)
        except redis.exceptions.NoScriptError:
            return self._router.call("EVAL", source, *keys, *args)

    def _require_fit(self) -> None:
        if fault := self._why_unfit():
            raise MqrlError(f"Redis at {self.address} {fault}")

    def _why_unfit(self) -> str | None:
        """Returns the end of a sentence that says why the server cannot hold a log, if it cannot."""
        try:
            client, sharded = self._router.client, self._router.may_be_sharded()
            about: dict[str, Any] = {**client.info("server"), **client.info("memory")}
        except redis.ResponseError:
            return None  # managed servers and ACLs may hide INFO
        except (redis.RedisError, OSError) as error:
            raise self._explain(error) from None
        mode = about.get("server_mode") or about.get("redis_mode")
        if mode == "cluster" and not sharded:
            if not self._router.uses_tcp:
                return _NEEDS_TCP
            log.warning(
                "This user may not list the nodes of the cluster at %s, so only those in the URL can lead "
                "to a new primary. Give it +cluster|slots.",
                self.address,
            )
        if mode == "sentinel":
            return "is a Sentinel. Write redis+sentinel://HOST:PORT/NAME, with the name of its primary."
        if int(str(about.get("redis_version", 7)).partition(".")[0]) < 7:
            return f"is {about['redis_version']}. {_NEEDS_7}"
        # No key of a run has an expiry, so the volatile-* policies never evict one.
        if str(policy := about.get("maxmemory_policy", "")).startswith("allkeys"):
            return (
                f"has maxmemory-policy {policy}, and would evict the queue. Set it to noeviction. A hosted "
                "Redis has that in its console, and ElastiCache in its parameter group. On your own, run: "
                "redis-cli CONFIG SET maxmemory-policy noeviction"
            )
        return None

    def _is_too_large(self, error: Exception, size: int) -> bool:
        """Returns whether the request is over the server's limit on size.

        It is if the server says so, or keeps hanging up on large requests while it answers small ones.
        """
        if isinstance(error, redis.ResponseError):
            return bool(_TOO_LARGE.search(str(error)))
        if type(error) is not redis.ConnectionError or size < _LARGE_BYTES:
            return False
        try:
            self._router.last_failed.call("PING")
        except (redis.RedisError, OSError):
            self._hang_ups = 0
        else:
            self._hang_ups += 1
        return self._hang_ups >= _HANG_UPS

    def _explain(self, error: Exception, words: Sequence[Any] = ()) -> MqrlError:
        """Turns a failure of redis-py into an error that gives its cause and its fix."""
        # Redis quotes the arguments of a command that it does not know, and they may be a password.
        cause = str(error).partition(", with args")[0].rstrip(".")
        if isinstance(error, redis.sentinel.MasterNotFoundError):
            # The library's message prints each Sentinel's options, which can include its password.
            return Unavailable(
                f"Cannot use Redis at {self.address}: no Sentinel there names that primary. Check that they "
                "are running, the primary's name, and ?sentinel_password= if they need one."
            )
        if newer := re.search(r"NEWER (\d+)", cause):
            return NewerFormat(
                f"The run's learner speaks protocol {newer[1]} on Redis at {self.address}, and this mqrl "
                f"speaks {PROTOCOL}. Upgrade mqrl."
            )
        if "DEPOSED" in cause:
            return Deposed("another learner holds the lease, or Redis lost it")
        if isinstance(error, redis.exceptions.OutOfMemoryError) or "maxmemory" in cause:
            return OutOfMemory(
                f"Redis at {self.address} is full. Raise its maxmemory, or lower queue.max_mb."
            )
        if self._is_too_large(error, size := _size(words)):
            what = f"a request of {size / 1e6:.1f} MB" if size >= _LARGE_BYTES else "so large a message"
            return TooLarge(
                f"Redis at {self.address} does not take {what}: {cause}. Raise its limit, or set "
                "queue.inline_mb and publish.cache_mb below that, so that larger ones go through the store."
            )
        failure, answered = (
            f"Cannot use Redis at {self.address}: {cause}.",
            isinstance(error, redis.ResponseError),
        )
        refused = False
        if isinstance(error, redis.exceptions.AskError | redis.exceptions.TryAgainError):
            failure = f"Redis at {self.address}"
            refused, fix = (False, _MIGRATING) if self._router.uses_tcp else (True, _NEEDS_TCP)
        elif isinstance(error, redis.exceptions.ClusterDownError):
            fix = "That ends once every hash slot has a primary. See: redis-cli --cluster check HOST:PORT"
        elif NOT_A_CLUSTER in cause:
            refused = True
            fix = "A URL's hosts must be nodes of one cluster. For Sentinels, write redis+sentinel://."
        elif "READONLY" in cause or isinstance(error, redis.ReadOnlyError):
            # A failover made it a replica. A new connection finds the new primary.
            self._router.client.connection_pool.disconnect()
            fix = "It is a replica. Name the primary, or the Sentinels in a redis+sentinel:// URL."
        elif isinstance(error, redis.AuthenticationError):
            refused = True
            fix = "Check the user and password in the URL; percent-encode any @ : / # or ? in them."
        elif answered and _NO_PERMISSION.search(cause):
            refused = True
            whose = f"a {'learner' if self._role == 'learner' else 'collector'}'s" if self._role else "the"
            fix = f"Give this user {whose} rights in deploy/redis/users.acl."
        elif "WRONGTYPE" in cause:
            refused = True
            fix = "Another program wrote one of this run's keys. Delete that key."
        elif "certificate" in cause.lower():
            refused = True
            fix = "Add ?ssl_ca_certs=FILE to the URL."
        elif "DB index" in cause or "SELECT is not allowed" in cause:
            refused = True
            fix = "Take the database's number off the end of the URL."
        elif answered and _UNSUPPORTED.search(cause):
            refused = True
            fix = f"mqrl needs streams and Lua scripts, with none of their commands disabled. {_NEEDS_7}"
        elif answered or isinstance(error, redis.BusyLoadingError):
            fix = "It is running, but does not serve this now. If that goes on, see its log or its quotas."
        elif self.address.startswith("file:"):
            fix = "It comes back with the run's learner."
        else:
            fix = "Check that it is running, and that --redis or MQRL_REDIS names it."
            if isinstance(error, redis.TimeoutError):
                fix += " If the link is slow, add ?socket_timeout=SECONDS to the URL."
        if not refused:
            return Unavailable(f"{failure} {fix}")
        if self._role and not self._admitted:
            return Denied(f"{failure} {fix}")
        return Refused.for_now(f"{failure} {fix}", worked_before=True)


def without_secrets(url: str) -> str:
    """Returns the URL without its user, password and options, even if they were not percent-encoded."""
    scheme, separator, rest = url.partition("://")
    if not (separator and re.fullmatch(r"\s*[a-zA-Z0-9+]+", scheme)):
        scheme, separator, rest = "", "", url
    if re.search(r"[?#].*@", rest, re.DOTALL):  # the secret could be on either side of the @
        return f"{scheme}{separator}..."
    address = re.split(r"[?#&]", rest.rpartition("@")[2])[0]
    if scheme.strip().lower() != "unix" and not _ADDRESS.fullmatch(address.strip()):
        address = "..."  # a login with no host after it, perhaps
    return f"{scheme}{separator}{address}"


def as_dict(flat: Sequence[bytes]) -> dict[str, str]:
    """Turns a script's [field, value, ...] reply into a dict of text."""
    words = [word.decode(errors="replace") for word in flat]
    return dict(zip(words[::2], words[1::2], strict=True))


def _size(words: Sequence[Any]) -> int:
    return sum(memoryview(word).nbytes for word in words if isinstance(word, bytes | memoryview))


@functools.cache
def _script(name: str) -> tuple[bytes, str]:
    """Returns a script's source, with the prelude before it, and the SHA-1 by which Redis knows it."""
    source = b"local PROTOCOL = %d\n" % PROTOCOL
    source += (_LUA / "prelude.lua").read_bytes() + (_LUA / f"{name}.lua").read_bytes()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


def _open_client(url: str, timeout_s: float) -> redis.Redis:
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_read_size": 1 << 18,
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
        "retry": Retry(NoBackoff(), 0),
    }
    url = url.strip()
    try:
        parts = urlsplit(url)
        if "#" in url or "@" in parts.query or (parts.netloc and "@" in parts.path):
            raise ValueError("the password ran over into the rest of the URL")
        if parts.scheme.endswith("+sentinel"):
            client = _through_sentinel(url, options)
        elif parts.scheme == "file":
            client = through_file(url, options)
        else:
            client = redis.Redis.from_url(parts.scheme + url[len(parts.scheme) :], **options)
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses unknown options now, without connecting
    except (ValueError, TypeError):
        # The library's message may quote a piece of the password.
        raise BadInput(
            f"The Redis URL {without_secrets(url)!r} or one of its options is not valid. {_FORMS} "
            "Percent-encode any @ : / # or ? in a password."
        ) from None
    return client


def _through_sentinel(url: str, options: dict[str, Any]) -> redis.Redis:
    """Opens a client of the primary that the Sentinels name.

    The URL is `redis[s]+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT]/NAME[?sentinel_password=...]`.
    """
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    name = unquote(parts.path.strip("/"))
    if not name or parts.scheme not in ("redis+sentinel", "rediss+sentinel"):
        raise ValueError("no primary is named")
    given = parse_url(f"redis://{login}{at}primary?{parts.query}")
    del given["host"]
    options = {**options, **given, **({"ssl": True} if parts.scheme.startswith("rediss") else {})}
    own_login = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    sentinel = redis.Sentinel(
        [(address.hostname or "", address.port or 26379) for address in addresses],
        sentinel_kwargs={**options, **own_login, "db": 0},
    )
    client: redis.Redis = sentinel.master_for(name, **options)
    return client


def run_keys(run: str, run_id: str) -> dict[str, str]:
    """Returns every key of a run, by its short name."""
    return {name: f"mqrl:{{{run}}}:{area}:{run_id}:{name}" for area in _KEYS for name in _KEYS[area].split()}
