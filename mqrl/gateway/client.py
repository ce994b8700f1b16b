"""A client of `mqrl gateway`. It needs only pyzmq, msgpack and NumPy, so this file can be copied alone.

with Client("tcp://127.0.0.1:5555") as gateway:
    episode = gateway.open(obs)  # `episode.action` is the first action
    action = episode.step(obs, reward)
    episode.close(obs, reward, terminated=True)
"""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import zmq

PROTOCOL = 1

RESEND_S = 1.0  # a living gateway replies within half of this, if only to say that it is busy
QUEUED_COPIES = 16  # while no gateway is there. At a lower mark, libzmq wakes the sender after each send
UNANSWERED_BYTES = 64 * 10**6  # so far over its size limit, a gateway hangs up without a reply

_DONTWAIT = int(zmq.DONTWAIT)  # pyzmq's enums are slow


class GatewayError(Exception):
    """An error from the gateway. `code` is one of the protocol's, or `no_answer`."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(f"{code}: {message}" if message else code)
        self.code = code


class Finished(GatewayError):
    """The run has met one of its limits."""


class Client:
    """A connection to a gateway, for use by one thread.

    It waits through a restart of the gateway, and gives up after `timeout_s` without any reply.
    `keys` is a `.key` file from `mqrl keys`. With `wait=False`, it gets its actions even while the run
    takes no data, and those steps are not trained on.
    """

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:5555",
        keys: str | os.PathLike[str] | None = None,
        *,
        wait: bool = True,
        timeout_s: float = 60.0,
    ) -> None:
        self.address = address if "://" in address else f"tcp://{address}"
        self.wait, self.timeout_s = wait, timeout_s
        self._name, self._seq = secrets.token_hex(8), 0
        self._pack = msgpack.Packer(default=_plain).pack
        curve = Path(keys).expanduser().read_bytes().split() if keys else None
        if curve is not None and [len(key) for key in curve] != [40] * 3:
            raise ValueError(f"{keys} is not a client's .key file from `mqrl keys`.")
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket = socket
        socket.linger, socket.sndhwm, socket.ipv6 = 0, QUEUED_COPIES, "[" in address
        socket.rcvtimeo = int(1000 * min(RESEND_S, timeout_s))
        if curve:
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = curve
        try:
            socket.connect(self.address)
        except zmq.ZMQError:
            socket.close()
            raise ValueError(f"{address!r} is no address of a gateway. Give tcp://HOST:PORT.") from None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def open(self, obs: Any, *, mask: Any = None, train: bool = True) -> "Episode":
        """Opens an episode. Without `train`, actions are the policy's best, and nothing is recorded."""
        return Episode(
            self, train, _checked(self.send([{"op": "open", "obs": obs, "mask": mask, "train": train}]))
        )

    def send(self, envs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Sends the protocol's entries for many environments at once. Any of the results may be an error."""
        results: list[dict[str, Any]] = self._ask(list(envs))["envs"]
        return results

    def describe(self) -> dict[str, Any]:
        """Returns the run's spaces and the gateway's limits."""
        return {key: value for key, value in self._ask([]).items() if key not in ("v", "seq", "envs")}

    def _ask(self, envs: list[Mapping[str, Any]]) -> dict[str, Any]:
        """Sends a request, again and again if need be, and returns its reply."""
        seq = self._seq = self._seq + 1
        request = self._pack(
            {"v": PROTOCOL, "seq": seq, "client": self._name, "wait": self.wait, "envs": envs}
        )
        if len(request) > UNANSWERED_BYTES:
            limit = self.describe()["limits"]["max_request_mb"]
            if len(request) > 1e6 * limit:
                raise GatewayError("too_large", f"The request is over gateway.max_request_mb = {limit:g}.")
        heard_at = time.monotonic()
        while True:
            with contextlib.suppress(zmq.Again):  # earlier copies are still on their way
                self._socket.send(request, _DONTWAIT)
            reply = self._receive(seq)
            if reply is None:
                if time.monotonic() - heard_at >= self.timeout_s:
                    hint = "Is a gateway there, and do the keys match?"
                    raise GatewayError("no_answer", f"{self.address} is silent. {hint}")
                continue
            if (code := reply.get("error")) is None:
                return reply
            if code not in ("busy", "too_fast"):
                raise (Finished if code == "finished" else GatewayError)(code, reply["message"])
            time.sleep(0.02 if code == "too_fast" else 0)
            heard_at = time.monotonic()

    def _receive(self, seq: int) -> dict[str, Any] | None:
        """Returns the reply to this request, or None on a timeout. Skips late replies to earlier ones."""
        while True:
            try:
                reply: dict[str, Any] = msgpack.unpackb(self._socket.recv(), strict_map_key=False)
            except zmq.Again:
                return None
            if reply["seq"] in (seq, None):
                return reply


class Episode:
    """An open episode, whose next action is `action`.

    If the gateway has cut or forgotten it, it goes on as a new one, whose return is not counted.
    """

    def __init__(self, client: Client, train: bool, result: dict[str, Any]) -> None:
        self._client, self._train = client, train
        self._id: int | None = None
        self._take(result)

    def step(self, obs: Any, reward: float, *, mask: Any = None, info: Any = None) -> Any:
        """Reports what the last action led to, and returns the next."""
        seen = {"obs": obs, "mask": mask}
        results = self._client.send([{"op": "step", **self._report(reward, info), **seen}])
        if results[0].get("error") == "unknown_episode":
            results = self._client.send([{"op": "open", "train": self._train, "partial": True, **seen}])
        self._take(_checked(results))
        return self.action

    def close(self, obs: Any, reward: float, *, terminated: bool, mask: Any = None, info: Any = None) -> None:
        """Ends the episode. If not `terminated` it is truncated, and its value is estimated from `obs`."""
        last = {"obs": obs, "mask": mask, "end": "terminated" if terminated else "truncated"}
        results = self._client.send([{"op": "close", **self._report(reward, info), **last}])
        if results[0].get("error") != "unknown_episode":
            _checked(results)
        self._id = None

    def _report(self, reward: Any, info: Any) -> dict[str, Any]:
        if self._id is None:
            raise ValueError("The episode is closed. Open another.")
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        return {"episode": self._id, "reward": reward, "info": info and _numbers(info)}

    def _take(self, result: dict[str, Any]) -> None:
        self._id = result["episode"]
        self.action: Any = result["action"]  # numbers, in lists and dicts
        self.version: int = result["version"]
        self.recorded: bool = result["recorded"]


def _checked(results: list[dict[str, Any]]) -> dict[str, Any]:
    if "error" in (result := results[0]):
        raise GatewayError(result["error"], result["message"])
    return result


def _numbers(info: Mapping[Any, Any], depth: int = 8) -> dict[str, Any]:
    """Returns the numbers in a Gymnasium `info`, which may hold anything. Only those are charted."""
    kept: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float):
            kept[str(key)] = float(value)
        elif isinstance(value, Mapping) and depth:
            kept[str(key)] = _numbers(value, depth - 1)
    return kept


def _plain(value: Any) -> Any:
    """Converts what msgpack cannot pack by itself. Large arrays go as binary data."""
    if isinstance(value, np.ndarray) and value.size > 32 and value.dtype.kind in "biuf":
        data = value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
        return {"dtype": value.dtype.name, "shape": value.shape, "data": data}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot go to a gateway. Use numbers, arrays, lists and dicts.")
