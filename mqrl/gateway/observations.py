"""Between a client's observation and mask, a record of their bytes, and the arrays of many such records."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mqrl.gateway.refusal import Refusal, shown
from mqrl.wire.spaces import EnvSpec, Leaf, Space, Tree, leaf_tree

_DTYPES = {np.dtype(code).name: np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}


class Observations:
    """A record holds each leaf in its wire dtype, and then the mask if the run has masks."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, leaves = spec, spec.observation.leaves
        self._readers = [_Reader(leaf, _name(leaf.path)) for leaf in leaves]
        [mask] = Space(leaf_tree("multi_binary", [spec.logits or 1], bool, 0, 1)).leaves
        self._mask, self._all_legal = _Reader(mask, "mask"), b"\1" * spec.logits if spec.mask_in else b""
        ends = np.cumsum(spec.discrete_sizes).tolist()
        self._choices = list(zip([0, *ends], ends, strict=False))
        fields = [(f"f{n}", leaf.wire_dtype, leaf.shape) for n, leaf in enumerate(leaves)]
        self._dtype = np.dtype([*fields, ("mask", bool, (len(self._all_legal),))])
        zeros = (np.clip(0, leaf.low, leaf.high).astype(leaf.wire_dtype) for leaf in leaves)
        self.blank = b"".join(leaf.tobytes() for leaf in zeros) + self._all_legal  # fit for padding

    def read(self, obs: Any, mask: Any, *, last: bool) -> bytes:
        """Raises Refusal. An episode's `last` mask may be empty, and its discrete values out of range."""
        tree = self._spec.observation.tree
        if "items" in tree:
            values = _leaf_values(tree, obs, ())
            record = b"".join(
                reader.read(x, last=last) for reader, x in zip(self._readers, values, strict=True)
            )
        else:
            record = self._readers[0].read(obs, last=last)
        if mask is None:
            return record + self._all_legal
        if not self._spec.mask_in:
            raise Refusal("bad_request", "This run has no masks. Leave mask out, or set env.masked.")
        flags = self._mask.read(mask)
        if not last and any(flags.find(1, start, end) < 0 for start, end in self._choices):
            raise Refusal("empty_mask", "mask allows no option of a choice. Allow one, or close the episode.")
        return record + flags

    def arrays(self, records: Sequence[bytes]) -> tuple[list[np.ndarray], np.ndarray | None]:
        """One [records, ...] a leaf, and the masks."""
        table = np.frombuffer(b"".join(records), self._dtype)
        leaves = [table[f"f{n}"].copy() for n in range(len(self._readers))]
        return leaves, table["mask"].copy() if self._spec.mask_in else None


class _Reader:
    """Takes a number, nested arrays, one flat array, or a map of dtype, shape and data."""

    def __init__(self, leaf: Leaf, name: str) -> None:
        self._leaf, self._name, self._size, self._dtype = leaf, name, leaf.size, leaf.wire_dtype
        self._floats = self._dtype.kind == "f"
        code = "f" if self._floats else {1: "b", 2: "h", 4: "i", 8: "q"}[self._dtype.itemsize]
        self._pack = struct.Struct(f"={leaf.size}{code.upper() if self._dtype.kind == 'u' else code}").pack
        self._low: Any = leaf.low
        self._high: Any = leaf.high
        if leaf.kind == "box" and self._dtype.kind in "iu":  # as in a collector, it may leave its bounds
            self._low, self._high = np.iinfo(self._dtype).min, np.iinfo(self._dtype).max
        self._least, self._most = (
            float(np.max(self._low)),
            float(np.min(self._high)),
        )  # safe for every element

    def read(self, value: Any, *, last: bool = False) -> bytes:
        if type(value) is dict:
            return self._cast(self._unpacked(value), last=last)
        numbers = self._flat(value)
        try:
            packed = self._pack(*numbers)
            if self._floats:
                if math.isfinite(sum(numbers)):
                    return packed
            elif self._least <= min(numbers) and max(numbers) <= self._most:
                return packed
        except (TypeError, OverflowError, struct.error):
            pass  # the slow way says what is wrong
        for number in numbers:
            if type(number) not in (int, float, bool):
                code = "bad_shape" if type(number) is list else "bad_request"
                raise Refusal(code, f"{self._name} has {shown(number)} where a number belongs.")
        return self._cast(np.array(numbers), last=last)

    def _flat(self, value: Any) -> list[Any]:
        if type(value) is not list:
            if self._size == 1 or type(value) not in (int, float, bool):
                return [value]
        elif len(value) == self._size and type(value[0]) is not list:
            return value
        rows = [value]
        for length in self._leaf.shape or (1,):
            if any(type(row) is not list or len(row) != length for row in rows):
                raise self._wrong_shape(_shape_of(value))
            rows = [item for row in rows for item in row]
        return rows

    def _unpacked(self, value: dict[Any, Any]) -> np.ndarray:
        match value:
            case {"dtype": str(name), "shape": list(shape), "data": bytes(data), **more} if not more:
                if name not in _DTYPES:
                    raise Refusal("bad_request", f"{self._name} cannot have the dtype {shown(name)}.")
                if shape != list(self._leaf.shape) and shape != [self._size]:
                    raise self._wrong_shape(shape)
                if len(data) != (size := self._size * _DTYPES[name].itemsize):
                    raise Refusal(
                        "bad_shape", f"{self._name} has {len(data)} bytes of data, and needs {size}."
                    )
                return np.frombuffer(data, np.uint8 if name == "bool" else _DTYPES[name])
        raise Refusal("bad_request", f"As a map, {self._name} has a dtype, a shape and binary data, only.")

    def _cast(self, given: np.ndarray, *, last: bool) -> bytes:
        if given.dtype == self._dtype and given.dtype.kind != "f" and self._leaf.kind == "box":
            return given.tobytes()
        with np.errstate(all="ignore"):
            values = given.astype(self._dtype)
            fits = np.isfinite(values if self._floats else given)
            if not fits.all():
                raise Refusal(
                    "not_finite", f"{self._name} has {given[~fits][0]}, which is no finite float32."
                )
            if last and self._leaf.kind != "box":
                given = self._leaf.nearest(given)
                values = given.astype(self._dtype)
            if not self._floats:
                fits = (values == given) & (given >= self._low) & (given <= self._high)
        if not fits.all():
            raise Refusal("out_of_range", f"{self._name} has {given[~fits][0]}, which is outside its space.")
        return values.tobytes()

    def _wrong_shape(self, shape: list[Any]) -> Refusal:
        found, wanted = ", ".join(map(shown, shape[:8])), list(self._leaf.shape)
        if shape == wanted:
            return Refusal("bad_shape", f"{self._name} has rows of unequal lengths. It needs shape {wanted}.")
        return Refusal("bad_shape", f"{self._name} has shape [{found}], and needs {wanted}.")


def _leaf_values(tree: Tree, value: Any, path: tuple[str | int, ...]) -> list[Any]:
    if "items" not in tree:
        return [value]
    keys = [key for key, _ in tree["items"]]
    if tree["kind"] == "tuple":
        if type(value) is not list or len(value) != len(keys):
            raise Refusal("bad_shape", f"{_name(path)} should be an array of {len(keys)} parts.")
    elif type(value) is not dict or value.keys() != set(keys):
        raise Refusal("bad_shape", f"{_name(path)} should be a map with just the keys {keys!s:.200}.")
    return [leaf for key, item in tree["items"] for leaf in _leaf_values(item, value[key], (*path, key))]


def _shape_of(value: Any) -> list[int]:
    shape: list[int] = []
    while type(value) is list and len(shape) < 8:
        shape.append(len(value))
        value = value[0] if value else None
    return shape


def _name(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, ("obs", *path)))
