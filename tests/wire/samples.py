"""Valid segments, and messages put together by hand."""

import struct

import msgpack
import numpy as np

from mqrl.errors import Corrupt
from mqrl.wire.segment import decode
from mqrl.wire.spaces import EnvSpec, Space, leaf_tree
from mqrl.wire.trajectory import TrajectorySchema

_OBSERVATION = [
    ["camera", leaf_tree("box", (4, 12, 12), "uint8", 0, 255)],
    ["gear", leaf_tree("discrete", (), "int64", 1, 5)],
    ["speed", leaf_tree("box", (2,), "float64", -np.inf, np.inf)],
]
_ACTION = [
    [0, leaf_tree("multi_discrete", (2,), "int64", 0, [1, 2])],
    [1, leaf_tree("box", (1,), "float32", -1, 1)],
]
SPEC = EnvSpec(
    Space({"kind": "dict", "items": _OBSERVATION}), Space({"kind": "tuple", "items": _ACTION}), "info"
)
FORM = TrajectorySchema(SPEC, max_steps=8, envs=2, state_size=3, info_fields=1)


def trajectory(steps=8):
    """The first environment is truncated at its first step."""
    arrays = {name: np.ones(shape, dtype) for name, (shape, dtype) in FORM.layout(steps, 1, 1).items()}
    arrays["terminated"][:] = arrays["truncated"][:] = False
    arrays["truncated"][0, 0] = True
    return arrays


def message(rows, blobs=(), **fields):
    """Follows the format's description, without the encoder."""
    header = {"format": 1, "version": 0, "slot": 0, "arrays": rows, **fields}
    head = msgpack.packb({**header, "data": None})[:-1]
    data = b""
    for blob in blobs:
        data += bytes(-(len(head) + 5 + len(data)) % 8) + blob
    return head + struct.pack(">BI", 0xC6, len(data)) + data


def admit(data):
    """What a learner does with an entry. Any exception is a bug: None is the only way to refuse."""
    try:
        arrays = decode(data, FORM.nbytes(worst_case=True)).arrays
        FORM.check(arrays, int(np.count_nonzero(arrays.get("valid", 0))))
    except Corrupt:
        return None
    return arrays
