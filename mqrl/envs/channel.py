"""The link between a collector and a copy's process: msgpack on a socket, large arrays in shared memory."""

import socket
from typing import Any

import msgpack
import numpy as np

SHARED_FROM_BYTES = 4096

_ARRAY, _NUMBER, _TUPLE = range(3)


class Channel:
    """One end of a link. The two ends take turns, as each message overwrites the `memory` of the last."""

    def __init__(self, link: socket.socket, memory: memoryview) -> None:
        self.link, self._memory, self._used = link, memory, 0
        self._packer = msgpack.Packer(default=self._encode, strict_types=True)
        self._unpacker = msgpack.Unpacker(ext_hook=self._decode, strict_map_key=False, max_buffer_size=0)

    def send(self, message: Any) -> None:
        self._used = 0
        self.link.sendall(self._packer.pack(message))

    def receive(self) -> list[Any]:
        """Reads once, and returns the messages that are whole by then. Raises EOFError."""
        try:
            data = self.link.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._unpacker.feed(data)
        return list(self._unpacker)

    def _encode(self, value: Any) -> msgpack.ExtType:
        if isinstance(value, tuple):
            return msgpack.ExtType(
                _TUPLE, msgpack.packb(list(value), default=self._encode, strict_types=True)
            )
        data, end = value.tobytes(), self._used + value.nbytes
        if value.nbytes >= SHARED_FROM_BYTES and end <= len(self._memory):
            self._memory[self._used : end] = data
            data, self._used = (self._used, end), end
        kind = _ARRAY if isinstance(value, np.ndarray) else _NUMBER
        return msgpack.ExtType(kind, msgpack.packb((value.dtype.str, value.shape, data)))

    def _decode(self, kind: int, packed: bytes) -> Any:
        if kind == _TUPLE:
            return tuple(msgpack.unpackb(packed, ext_hook=self._decode, strict_map_key=False))
        dtype, shape, data = msgpack.unpackb(packed)
        array = np.ndarray(
            shape, dtype, bytearray(data if type(data) is bytes else self._memory[slice(*data)])
        )
        return array if kind == _ARRAY else array[()]
