"""Named arrays as safetensors bytes."""

from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from mqrl.errors import Corrupt

Tensors = dict[str, np.ndarray]


def dump_tensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    # safetensors writes an array's memory as it lies, so a strided one would come back shuffled.
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in tensors.items()})


def load_tensors(data: bytes) -> Tensors:
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # a KeyError is a dtype that NumPy lacks
        raise Corrupt(f"the tensors cannot be read: {error}") from None


def under(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Those whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}
