import pickle
import tracemalloc

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_st

from mqrl.errors import Corrupt
from mqrl.wire.segment import MAX_ARRAYS, MAX_HEADER_BYTES, Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.wire.samples import admit, message, trajectory

DTYPES = st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
ARRAYS = arrays_st.arrays(DTYPES, arrays_st.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3))
VALID = encode(Segment(3, 1, trajectory()))


def round_trip(**arrays):
    """The message's size, once it has proved to hold the same bits."""
    data = encode(Segment(0, 0, arrays))
    assert_same_bits(decode(data).arrays, arrays)
    return len(data)


def assert_same_bits(ours, theirs):
    def bits(arrays):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    assert bits(ours) == bits(theirs)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def stacked(frames, join, axis, depth=4):
    """[T + depth - 1, B, ...] -> [T, B, ...], each step holding the last `depth` frames."""
    return join([frames[n : len(frames) - depth + 1 + n] for n in range(depth)], axis=axis)


@given(
    st.integers(0, 2**63 - 1), st.integers(0, 4096), st.dictionaries(st.text(max_size=9), ARRAYS, max_size=5)
)
def test_any_segment_comes_back_bit_for_bit(version, slot, arrays):
    segment = decode(encode(Segment(version, slot, arrays)))
    assert (segment.version, segment.slot) == (version, slot)
    assert_same_bits(segment.arrays, arrays)


def test_strided_arrays_come_back_in_order():
    grid = np.arange(24).reshape(4, 6)
    views = {"transposed": grid.T, "sliced": grid[::2, ::-3], "broadcast": np.broadcast_to(1.5, (2, 2))}
    round_trip(**views)
    assert_same_bits(load_tensors(dump_tensors(views)), views)


def test_raw_arrays_are_aligned_views_of_the_message():
    data = encode(Segment(0, 0, {"odd": noise(3), "wide": np.arange(5.0), "large": noise(100_001)}))
    for array in decode(data).arrays.values():
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))
        assert array.flags.aligned
        assert not array.flags.writeable


def test_a_segment_is_plain_msgpack_as_described():
    data = encode(Segment(7, 2, {"x": np.float32([1, 2])}))
    row, blob = ["x", "<f4", [2], "raw", 8], np.float32([1, 2]).tobytes()
    assert data == message([row], [blob], version=7, slot=2)
    plain = msgpack.unpackb(data)
    assert plain.pop("data").endswith(blob)
    assert plain == {"format": 1, "version": 7, "slot": 2, "arrays": [row]}


def test_zstd_is_used_only_where_it_pays():
    def packing(array):
        return msgpack.unpackb(encode(Segment(0, 0, {"x": array})))["arrays"][0][3]

    flat = np.repeat(noise(100), 1000)
    assert (packing(flat), packing(noise(100_000)), packing(flat[:100])) == ("zstd", "raw", "raw")
    assert round_trip(x=flat) < 2000


@pytest.mark.parametrize(
    ("frame", "join", "axis"),
    [
        ((40, 50), np.stack, 2),
        ((40, 50), np.stack, -1),
        ((40, 50, 3), np.stack, 2),
        ((3, 40, 50), np.stack, 2),
        ((3, 40, 50), np.concatenate, 2),
        ((40, 50, 3), np.concatenate, -1),
    ],
    ids=["4xHxW", "HxWx4", "4xHxWx3", "4x3xHxW", "12xHxW", "HxWx12"],
)
def test_a_stack_of_noise_frames_costs_little_more_than_one_frame(frame, join, axis):
    frames = noise(67, 2, *frame)
    stack = stacked(frames, join, axis)
    stack[30:, 1] = stacked(noise(37, 1, *frame, seed=1), join, axis)[:, 0]  # a reset
    assert round_trip(obs=stack) < 1.1 * frames[:64].nbytes


@given(
    st.sampled_from([(np.stack, 2), (np.stack, -1), (np.concatenate, 2), (np.concatenate, -1)]),
    st.integers(1, 6),
    st.integers(1, 9),
    st.lists(st.integers(0, 10**6), max_size=8),
)
def test_frames_that_only_nearly_repeat_come_back_exactly(layout, depth, steps, damage):
    stack = stacked(noise(steps + depth - 1, 3, 3, 150, 3), *layout, depth)
    stack.flat[[index % stack.size for index in damage]] ^= 1
    round_trip(obs=stack)


def test_stacked_floats_keep_nan_and_the_sign_of_zero():
    frames = np.random.default_rng(0).choice(np.float32([0, np.nan, 1]), (12, 2, 50, 50))
    stack = stacked(frames, np.stack, 2)
    stack[5, 0, 0][stack[5, 0, 0] == 0] = -0.0
    round_trip(obs=stack)


def test_a_message_that_is_cut_anywhere_or_overlong_is_refused():
    for data in [*(VALID[:end] for end in range(len(VALID))), VALID + b"\0"]:
        with pytest.raises(Corrupt):
            decode(data)


def one(dtype="|u1", shape=(4,), packing="raw", blob=bytes(4)):
    return message([["x", dtype, shape, packing, len(blob)]], [blob])


def nested(depth):
    return message([]).replace(b"arrays\x90", b"arrays" + b"\x91" * depth + b"\x90")


def frames(plain):
    return one(shape=(2, 1, 2, 1), packing="stack_first", blob=zstandard.compress(plain))


REFUSED = {
    "pickle": (pickle.dumps({"format": 1}), "header"),
    "a later format": (message([], format=2, novelty=1), "in format 2, and this mqrl reads format 1"),
    "an extra field": (message([], extra=1), "no 'data'"),
    "a negative version": (message([], version=-1), "wrong type"),
    "a slot that is a flag": (message([], slot=True), "wrong type"),
    "an extension": (message([], slot=msgpack.ExtType(5, b"x")), "wrong type"),
    "some nesting": (nested(5), "nested too deeply"),
    "deep nesting": (nested(100_000), "header"),
    "a huge header": (message([["x" * MAX_HEADER_BYTES, "|u1", [0], "raw", 0]]), "too large"),
    "too many arrays": (
        message([[str(n), "|u1", [0], "raw", 0] for n in range(MAX_ARRAYS + 1)]),
        "too large",
    ),
    "a name used twice": (message([["x", "|u1", [0], "raw", 0]] * 2, [b"", b""]), "'x' twice"),
    "objects": (one(dtype="|O"), "dtype '|O', which cannot travel"),
    "a negative size": (one(shape=(-1,)), "impossible shape"),
    "too many dimensions": (one(shape=(4,) + (1,) * 10), "impossible shape"),
    "a vast empty array": (one(shape=(0, 2**62, 2**62), blob=b""), "impossible shape"),
    "too few bytes": (one(shape=(5,)), "4 bytes where its shape needs 5"),
    "spare bytes": (message([], [bytes(9)]), "do not fill"),
    "an unknown packing": (one(packing="gzip"), "'gzip' is unknown"),
    "a stack that is flat": (one(packing="stack_last"), "does not fit the shape"),
    "not zstd": (one(packing="zstd"), "zstd cannot read it"),
    "bytes after zstd": (
        one(packing="zstd", blob=zstandard.compress(bytes(4)) + b"!"),
        "zstd cannot read it",
    ),
    "zstd of no stated size": (
        one(packing="zstd", blob=zstandard.ZstdCompressor(write_content_size=False).compress(bytes(4))),
        "decompresses to",
    ),
    "a first step that repeats": (frames(b"\1\0abc"), "do not add up"),
    "a missing frame": (frames(b"\0\0abc"), "do not add up"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_message_is_refused_with_its_reason(case):
    data, reason = REFUSED[case]
    with pytest.raises(Corrupt) as caught:
        decode(data)
    assert reason in str(caught.value)


def test_a_stack_is_read_as_described():
    assert decode(frames(b"\0\1abc")).arrays["x"].tobytes() == b"abbc"


@pytest.mark.parametrize(
    ("shape", "reason"), [((4,), "decompresses to 20000000 bytes"), ((20_000_000,), "over the limit of 1000")]
)
def test_a_zip_bomb_is_refused_before_it_takes_memory(shape, reason):
    data = one(shape=shape, packing="zstd", blob=zstandard.compress(bytes(20_000_000)))
    tracemalloc.start()
    try:
        with pytest.raises(Corrupt, match=reason):
            decode(data, max_bytes=1000)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_the_size_limit_is_inclusive():
    assert decode(one(), max_bytes=4).arrays["x"].size == 4
    with pytest.raises(Corrupt, match="over the limit of 3"):
        decode(one(), max_bytes=3)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(VALID) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_safe(changes):
    data = bytearray(VALID)
    for index, value in changes:
        data[index] = value
    for array in (admit(bytes(data)) or {}).values():
        assert np.isfinite(array).all()


@given(st.binary(max_size=200))
def test_random_bytes_are_refused(data):
    assert admit(data) is None
    assert admit(VALID[:30] + data) is None


def test_tensors_that_cannot_be_read_are_corrupt():
    good = dump_tensors({"x": np.zeros(2, np.float16)})
    for data in (b"", good[:-1], good.replace(b'"F16"', b'"BF16"').replace(b" ", b"", 1)):
        with pytest.raises(Corrupt, match="tensors cannot be read"):
            load_tensors(data)
