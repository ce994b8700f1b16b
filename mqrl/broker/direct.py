"""Sends commands on connections that stay out of redis-py's pool between calls.

Between two segments the CPU's caches go cold, and then the pool, the retries and the hooks of
`execute_command` double a call's CPU time, from about 130 µs to 250. That is 2 to 3% of all the CPU time of
the CartPole benchmark, W1.
"""

import time
from collections import deque
from typing import Any

import hiredis
import redis

TRUSTED_S = 0.05  # a connection that was idle for longer is first asked whether the server has hung up
COPIED_BYTES = 256 << 10  # a larger memoryview is sent from where it lies


class DirectConnections:
    """Gives each call a connection to itself, so it is thread-safe. After a failure, it connects again."""

    def __init__(self, client: redis.Redis) -> None:
        self.client = client
        self._idle: deque[tuple[Any, float]] = deque()  # each with the time of its last use

    def call(self, *words: Any) -> Any:
        connection = self._take()
        try:
            connection.send_packed_command(_packed(connection, words), check_health=False)
            reply = self.client.parse_response(connection, words[0])
        except BaseException as error:
            if not isinstance(error, redis.ResponseError):  # a reply may still be on its way
                connection.disconnect()
            self.client.connection_pool.release(connection)
            raise
        self._idle.append((connection, time.monotonic()))
        return reply

    def _take(self) -> Any:
        """Returns the last connection used, or after a long pause, one that the pool has checked."""
        pool = self.client.connection_pool
        try:
            connection, used_at = self._idle.pop()
        except IndexError:
            return pool.get_connection()
        if time.monotonic() < used_at + TRUSTED_S:
            return connection
        pool.release(connection)
        return pool.get_connection()


def _packed(connection: Any, words: tuple[Any, ...]) -> list[Any]:
    if any(type(word) is memoryview and word.nbytes > COPIED_BYTES for word in words):
        return list(connection.pack_command(*words))
    return [hiredis.pack_command(words)]
