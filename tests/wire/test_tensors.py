import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hn

from mqrl.errors import Corrupt
from mqrl.wire.schema import all_finite
from mqrl.wire.tensors import dump_tensors, load_tensors

DTYPES = st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
ARRAYS = hn.arrays(DTYPES, hn.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(min_size=1, max_size=6), ARRAYS, max_size=5), st.booleans())
def test_the_safetensors_library_reads_what_mqrl_writes(tensors, transposed):
    tensors = {name: array.T if transposed else array for name, array in tensors.items()}
    data = dump_tensors(tensors)
    for found in (safetensors.numpy.load(data), load_tensors(data)):
        assert found.keys() == tensors.keys()
        for name, array in tensors.items():
            assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
            assert found[name].tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [object, ">f4", "U3"])
def test_a_dtype_that_cannot_be_stored_is_named(dtype):
    with pytest.raises(TypeError, match="'odd' has the dtype"):
        dump_tensors({"odd": np.zeros(2, dtype)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "finite"), [(1, True), (3e38, True), (np.inf, False), (np.nan, False)])
def test_a_value_whose_square_overflows_is_still_finite(value, finite):
    assert all_finite(np.array([[0, value], [-value, 1]], np.float32)) is finite


def test_a_file_brings_its_own_values_and_needs_exactly_its_data():
    first, second = (dump_tensors({"w": np.full(3, value, np.float32)}) for value in (1, 2))
    assert [load_tensors(data)["w"].tolist() for data in (first, second)] == [[1] * 3, [2] * 3]
    for damaged in (second[:-1], second + b"\0", second[:20], b""):
        with pytest.raises(Corrupt):
            load_tensors(damaged)
