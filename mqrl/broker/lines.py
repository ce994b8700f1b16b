"""Commands on connections that stay out of redis-py's pool.

Between two segments the CPU's caches have gone cold, and then the pool, the retries and the hooks of
`execute_command` take twice as long as the round trip itself.
"""

import time
from collections import deque
from typing import Any

import hiredis
import redis

TRUSTED_S = 0.05  # a connection that was idle for longer is first asked whether the server has hung up
COPIED_BYTES = 256 << 10  # a larger memoryview is sent from where it lies


class Lines:
    """Thread-safe: a call has a connection to itself. After a failure, the next call connects again."""

    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._idle: deque[tuple[Any, float]] = deque()  # each with the time of its last use

    def call(self, *words: Any) -> Any:
        line = self._take()
        try:
            line.send_packed_command(_packed(line, words), check_health=False)
            reply = self._client.parse_response(line, words[0])
        except BaseException as error:
            if not isinstance(error, redis.ResponseError):  # a reply may still be on its way
                line.disconnect()
            self._client.connection_pool.release(line)
            raise
        self._idle.append((line, time.monotonic()))
        return reply

    def _take(self) -> Any:
        pool = self._client.connection_pool
        try:
            line, used_at = self._idle.pop()
        except IndexError:
            return pool.get_connection()
        if time.monotonic() < used_at + TRUSTED_S:
            return line
        pool.release(line)
        return pool.get_connection()


def _packed(line: Any, words: tuple[Any, ...]) -> list[Any]:
    if any(type(word) is memoryview and word.nbytes > COPIED_BYTES for word in words):
        return list(line.pack_command(*words))
    return [hiredis.pack_command(words)]
