"""The policies that the policy map has moved out of memory and into the store.

A version or a checkpoint has a pointer in place of each: its bundle's epoch, number and hashes, packed in an
array.
"""

import contextlib
import secrets
import struct
import time
from collections.abc import Iterator

import numpy as np

from mqrl.errors import Corrupt, MqrlError
from mqrl.multiagent.policy_map import POINTER
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.epochs import Epoch, owned
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore
from mqrl.wire.tensors import Tensors, dump_tensors, load_tensors

GRACE_S = 15.0  # for an update that is under way when its learner is told to stop

_POINTER_FORMAT = struct.Struct("<QQ32s32s32s")


class StoredPolicies:
    """Implements `PolicyStore` over a run's store, and waits out its outages."""

    def __init__(self, objects: RunStore, retrier: Retrier) -> None:
        self._objects, self._retrier = objects, retrier
        self._last_ms: int | None = None

    def put(self, parts: dict[str, Tensors]) -> np.ndarray:
        """Stores a policy's parts, and returns the pointer to them."""
        data = {part: dump_tensors(tensors) for part, tensors in parts.items()}
        with _within_an_update():
            # Retention goes by these times, so they must rise even if this host's clock is behind.
            if self._last_ms is None:
                stored = self._retrier.retry("The store", lambda: self._objects.bundles("policies"), GRACE_S)
                self._last_ms = stored[-1].epoch if stored else 0
            self._last_ms = max(self._last_ms + 1, int(time.time() * 1000))
            bundle = Bundle.of("policies", secrets.randbelow(10**9), self._last_ms, data)
            self._retrier.retry("The store", lambda: self._objects.write(bundle, data), GRACE_S)
        hashes = (bytes.fromhex(bundle.hashes[part]) for part in PARTS["policies"])
        return np.frombuffer(_POINTER_FORMAT.pack(bundle.epoch, bundle.number, *hashes), np.uint8)

    def get(self, pointer: np.ndarray, part: str) -> Tensors:
        with _within_an_update() if part == "trainer" else contextlib.nullcontext():
            return self._retrier.retry("The store", lambda: _read(self._objects, pointer, part), GRACE_S)


def with_stored_policies(objects: RunStore, data: bytes, part: str) -> bytes:
    """Returns a part of a version or a checkpoint, with the policies themselves in place of their pointers.

    `part` is acting, rest or trainer. Whatever outlasts retention, such as `best`, is copied this way.
    """
    if f'/{POINTER}"'.encode() not in data[: 8 + int.from_bytes(data[:8], "little")]:
        return data
    tensors = load_tensors(data)
    for key in [key for key in tensors if key.endswith(f"/{POINTER}")]:
        own = _read(objects, tensors.pop(key), part)
        tensors |= {key.removesuffix(POINTER) + name: array for name, array in own.items()}
    return dump_tensors(tensors)


def expired_policies(objects: RunStore, epoch: Epoch) -> list[Bundle]:
    """Lists the policies from before the oldest checkpoint that no kept checkpoint or version points to."""
    if not (stored := objects.bundles("policies", half_written=True)):
        return []
    try:
        kept = [_pointers(objects, bundle, "tensors") for bundle in owned(objects, "checkpoints", epoch)]
        horizon = max((time_ms for time_ms, _ in kept[0]), default=0) if kept else 0
        kept += [_pointers(objects, bundle, "acting") for bundle in owned(objects, "versions", epoch)]
    except (Missing, Corrupt):
        return []  # until retention has removed what is damaged
    named = set[tuple[int, int]]().union(*kept)
    return [b for b in stored if b.epoch < horizon and (b.epoch, b.number) not in named]


def _pointers(objects: RunStore, bundle: Bundle, part: str) -> set[tuple[int, int]]:
    """Returns the epoch and number of each policy that a bundle's part points to."""
    tensors = load_tensors(objects.read(bundle, part))
    return {
        _POINTER_FORMAT.unpack(array.tobytes())[:2]
        for key, array in tensors.items()
        if key.endswith(f"/{POINTER}")
    }


def _read(objects: RunStore, pointer: np.ndarray, part: str) -> Tensors:
    epoch, number, *hashes = _POINTER_FORMAT.unpack(pointer.tobytes())
    bundle = Bundle(
        "policies", number, epoch, dict(zip(PARTS["policies"], map(bytes.hex, hashes), strict=True))
    )
    return load_tensors(objects.read(bundle, part))


@contextlib.contextmanager
def _within_an_update() -> Iterator[None]:
    """Turns a stop into a failure, so that the learner writes no last checkpoint.

    That would save some policies with their update and some without.
    """
    try:
        yield
    except Stopped:
        raise MqrlError(
            "The store was out of reach in the middle of an update, which is not saved."
        ) from None
