"""Fuzzes the decoder and the trajectory check. It is run by hand, and each finding becomes a test.

pip install atheris
python -m tests.wire.fuzz_segment -max_total_time=60
"""

import random
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import msgpack
import zstandard

with atheris.instrument_imports(include=["mqrl"]):
    from mqrl.wire.segment import STACKS, Segment, encode
    from tests.wire.samples import admit, message, trajectory

DTYPES = ["|b1", "|u1", "<i8", "<f4", "<f8", "|O"]
SIZES = [0, 1, 2, 3, 4, 6, 8, 9, 12, 2**31, 2**63 - 1, -1, 1.0, None]


def mutate(data, max_size, seed):
    """Changing bytes alone rarely gets past the sizes in the header, or into a compressed array."""
    rng = random.Random(seed)
    try:
        rows = msgpack.unpackb(data)["arrays"]
        offset, blobs = len(message(rows)), []
        for *_, nbytes in rows:
            offset += -offset % 8
            blobs.append(data[offset : offset + nbytes])
            offset += nbytes
        n = rng.randrange(len(rows))
        match rng.randrange(7):
            case 0:
                rows[n][1] = rng.choice(DTYPES)
            case 1:
                rows[n][2] = rng.choices(SIZES, k=rng.randrange(6))
                blobs[n] = rng.choice([blobs[n], b"", bytes(1), bytes(4), bytes(8)])
            case 2:
                rows[n][3] = rng.choice(["zstd", *STACKS])
                blobs[n] = zstandard.compress(blobs[n])
            case 3:
                plain = zstandard.decompress(blobs[n])
                blobs[n] = zstandard.compress(atheris.Mutate(plain, len(plain) + 8))
            case 4 | 5:
                blobs[n] = atheris.Mutate(blobs[n], len(blobs[n]) or 1)
            case _:
                return atheris.Mutate(data, max_size)
        rows[n][4] = len(blobs[n])
        return message(rows, blobs)[:max_size]
    except Exception:  # an earlier mutation left no structure to work with
        return atheris.Mutate(data, max_size)


if __name__ == "__main__":
    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as corpus:
        for steps in (1, 2, 8):
            Path(corpus, str(steps)).write_bytes(encode(Segment(0, 0, trajectory(steps))))
        atheris.Setup([*sys.argv, "-malloc_limit_mb=64", corpus], admit, custom_mutator=mutate)
        atheris.Fuzz()
