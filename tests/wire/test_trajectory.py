import json
import re
from dataclasses import replace

import numpy as np
import pytest

from mqrl.config.sections import EnvSettings
from mqrl.errors import Corrupt
from mqrl.wire.segment import Segment, encode
from mqrl.wire.spaces import EnvSpec, Space, leaf_tree
from tests.wire.samples import FORM, SPEC, admit, trajectory


def refused(reason):
    return pytest.raises(Corrupt, match=re.escape(reason))


@pytest.mark.parametrize("steps", [1, 8])
def test_a_sound_segment_passes(steps):
    assert admit(encode(Segment(0, 0, trajectory(steps))))["valid"].shape == (steps, 2)


def test_the_largest_sound_segment_is_exactly_the_worst_case():
    most = EnvSettings(target="any", episode_info={f"key{n}": "sum" for n in range(64)})
    arrays = {name: np.ones(shape, dtype) for name, (shape, dtype) in FORM.layout(8, 16, 16).items()}
    arrays["terminated"][:] = False
    arrays["metrics"] = np.zeros((len(arrays["episodes"]) * len(most.episode_metrics), 3))
    assert sum(a.nbytes for a in admit(encode(Segment(0, 0, arrays))).values()) == FORM.nbytes(
        worst_case=True
    )


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("obs.2", np.nan, "the observation 'speed' has a NaN"),
        ("final.2", -np.inf, "the final observation 'speed' has a NaN or infinite"),
        *((name, np.inf, f"the field {name!r} has a NaN") for name in ("reward", "logp", "real", "state")),
        ("episodes", np.nan, "the field 'episodes' has a NaN"),
        ("episodes", 1e308, "the field 'episodes' has a negative count or an impossible total"),
        ("info", -1, "the field 'info' has a negative count"),
        ("obs.1", 0, "the observation 'gear' is outside the observation space"),
        ("final.1", 6, "the final observation 'gear' is outside"),
        ("choice", 2, "the action is outside the action space"),
        ("mask", False, "its mask forbids"),
        ("terminated", True, "both 'terminated' and 'truncated'"),
        (
            "truncated",
            False,
            "the final observation 'camera' is uint8[1, 4, 12, 12], not uint8[0, 4, 12, 12]",
        ),
        ("valid", False, "it has 14 steps where its entry says 16"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, reason):
    arrays = trajectory()
    arrays[name][0] = value
    with refused(reason):
        FORM.check(arrays, 16)


@pytest.mark.parametrize("name", list(trajectory()))
def test_every_field_must_be_there_in_its_shape_and_dtype(name):
    array = trajectory()[name]
    for wrong in (array[None], array.astype(np.int16), array.flat[0], array[..., None][..., :0]):
        with pytest.raises(Corrupt):
            FORM.check({**trajectory(), name: np.asarray(wrong)}, 16)
    with refused(f"{name!r} is missing"):
        FORM.check({key: value for key, value in trajectory().items() if key != name}, 16)


def test_a_wrong_dtype_a_strange_flag_and_a_long_segment_are_explained():
    with refused("the field 'reward' is float64[8, 2], not float32[8, 2]"):
        FORM.check({**trajectory(), "reward": np.ones((8, 2))}, 16)
    with refused("the field 'valid' has a flag that is neither true nor false"):
        FORM.check({**trajectory(), "valid": np.full((8, 2), 2, np.uint8).view(bool)}, 16)
    with refused("the run allows 1 to 8"):
        FORM.check(trajectory(9), 18)


def test_a_space_description_survives_strict_json():
    spec = EnvSpec.from_json(json.loads(json.dumps(SPEC.to_json(), allow_nan=False)))
    assert spec == SPEC
    assert str(spec.observation) == (
        "Dict(camera: Box(4x12x12, uint8), gear: Discrete(5, start=1), speed: Box(2, float64))"
    )
    assert spec.observation.leaves[2].low.tolist() == [-np.inf] * 2
    assert (spec.discrete_sizes.tolist(), spec.logits, spec.continuous_size) == ([2, 3], 5, 1)
    assert spec.discrete_columns.tolist() == [[0, 1, 5], [2, 3, 4]]


def test_differences_between_spaces_are_shown_even_in_bounds_alone():
    narrow, wide = (replace(SPEC, action=Space(leaf_tree("box", (1,), "f4", 0, high))) for high in (1, 2))
    assert narrow.differences(narrow) == []
    (line,) = narrow.differences(wide)
    assert re.match(r'actions: .*"high": 1.0} -> .*"high": 2.0}', line)
    assert narrow.differences(replace(narrow, mask_in=None)) == ["action mask: info['action_mask'] -> none"]
