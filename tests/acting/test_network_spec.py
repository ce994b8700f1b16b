import numpy as np
import pytest
from gymnasium import spaces

from mqrl.envs.describe import describe
from mqrl.errors import BadInput
from tests.support.known_answers import box
from tests.support.parts import net_spec_for


def net_spec(space, **settings):
    return net_spec_for(describe(space, spaces.Discrete(2)), **settings)


def pixels(*shape):
    return box(*shape, low=0, high=255, dtype=np.uint8)


@pytest.mark.parametrize(
    ("shape", "channels", "encoder", "read_as"),
    [
        ((84, 84), "auto", "nature", (1, 84, 84)),
        ((4, 84, 84), "auto", "nature", (4, 84, 84)),
        ((84, 84, 1), "auto", "nature", (1, 84, 84)),
        ((8, 8, 119), "auto", "board", (119, 8, 8)),
        ((17, 9, 9), "auto", "board", (17, 9, 9)),
        ((6, 7, 3), "auto", "board", (3, 6, 7)),
        ((6, 7, 12), "last", "board", (12, 6, 7)),
        ((5, 5, 12), "first", "board", (5, 5, 12)),
    ],
)
def test_the_channel_axis_is_found_or_given(shape, channels, encoder, read_as):
    (image,) = net_spec(pixels(*shape), channels=channels).images
    assert (image.encoder, image.shape, image.scale) == (encoder, read_as, None)


@pytest.mark.parametrize(
    "space",
    [
        pixels(128),
        pixels(4, 128),
        box(5, 5, 3),
        box(5, 5, 3, low=-3e38, high=3e38),
        box(5, 5, 3, dtype=np.int64),
    ],
    ids=str,
)
def test_what_is_flat_or_has_no_bounds_is_normalised_as_features(space):
    assert (net_spec(space).images, net_spec(space).vectors) == ((), (0,))


def test_an_unbounded_grid_that_is_forced_through_a_cnn_is_not_scaled_to_nothing():
    assert (
        net_spec(box(5, 5, 3, dtype=np.int64), encoder="board", image_scale="declared").images[0].scale == 1
    )


def test_an_encoder_that_cannot_fit_is_refused_with_one_that_can():
    with pytest.raises(
        BadInput, match=r"needs an image, but the observations are Box\(4, float32\). Use auto"
    ):
        net_spec(box(4), encoder="resnet")
    with pytest.raises(BadInput, match="36 pixels a side or more, not 10x10. Use board"):
        net_spec(pixels(10, 10, 4), encoder="nature")


def test_the_plan_is_printed_in_words():
    assert (
        str(net_spec(box(4), hidden=[8, 4], activation="relu", memory="lstm", memory_size=5))
        == "MLP 8x4 relu + LSTM 5"
    )
    assert str(net_spec(box(4), hidden=[])) == "linear"
