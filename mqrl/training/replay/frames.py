"""Keeps a replay's images compressed."""

import numpy as np
import zstandard

from mqrl.acting.network_spec import Image
from mqrl.wire.spaces import Leaf
from mqrl.wire.tensors import Tensors

RECENT_BYTES = 32 << 20  # of raw planes, among which a repeated one is looked for


def is_worth_compressing(image: Image, leaf: Leaf) -> bool:
    return leaf.wire_dtype.itemsize == 1 and image.shape[1] * image.shape[2] >= 1024


class Frames:
    """A column of images. Each plane is compressed once, and shared by all the stacks that show it.

    A row holds references to its planes, so a plane is freed along with the last row that shows it.
    """

    def __init__(self, rows: int, image: Image, leaf: Leaf) -> None:
        self._image, self._leaf = image, leaf
        self._planes = np.full((rows, image.shape[0]), b"", object)
        self._recent: dict[bytes, bytes] = {}  # raw -> compressed, oldest first
        self._compressor, self._decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()

    def __setitem__(self, rows: np.ndarray, pixels: np.ndarray) -> None:
        planes = np.moveaxis(pixels, -1, -3) if self._image.channels_last else pixels
        flat = planes.reshape(len(rows) * self._image.shape[0], -1)
        packed = np.empty(len(flat), object)
        packed[:] = [self._pack(plane.tobytes()) for plane in flat]
        self._planes[rows] = packed.reshape(len(rows), -1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        data = bytearray().join(map(self._decompressor.decompress, self._planes[rows].flat))
        shape, pixels = self._leaf.shape, np.frombuffer(data, self._leaf.wire_dtype)
        if not self._image.channels_last:
            return pixels.reshape(len(rows), *shape)
        return np.moveaxis(pixels.reshape(len(rows), *shape[:-3], shape[-1], *shape[-3:-1]), -3, -1)

    def dump(self, rows: np.ndarray) -> Tensors:
        """Returns the rows' distinct planes, still compressed, and the index that `load` needs."""
        numbers: dict[bytes, int] = {}
        index = [numbers.setdefault(plane, len(numbers)) for plane in self._planes[rows].flat]
        ends = np.cumsum([len(plane) for plane in numbers], dtype=np.int64)
        data = np.frombuffer(b"".join(numbers), np.uint8)
        return {"index": np.array(index, np.int32), "ends": ends, "data": data}

    def load(self, rows: np.ndarray, dumped: Tensors) -> None:
        data, ends = dumped["data"].tobytes(), dumped["ends"].tolist()
        planes = np.empty(len(ends), object)
        planes[:] = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        self._planes[rows] = planes[dumped["index"]].reshape(len(rows), self._image.shape[0])

    def _pack(self, raw: bytes) -> bytes:
        if (packed := self._recent.get(raw)) is None:
            # Copied, since zstd's result keeps the whole buffer that the worst case would have needed.
            packed = self._recent[raw] = bytes(memoryview(self._compressor.compress(raw)))
            if len(self._recent) * len(raw) > RECENT_BYTES:
                self._recent = dict(list(self._recent.items())[len(self._recent) // 2 :])
        return packed
