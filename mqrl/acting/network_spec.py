"""Decides which network fits the spaces. Both the torch and the NumPy forward pass are built from this."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mqrl.config.algo import CriticSettings
from mqrl.config.sections import NetworkSettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec, Leaf

NORMALIZED_LIMIT = 10.0
NORM_EPSILON = 1e-5  # added to the variance by which a layer is standardised

_MIN_SIDE = {"nature": 36, "small": 20, "resnet": 8, "board": 1, "tower": 1}


@dataclass(frozen=True)
class Image:
    """A leaf that is read as [channels, height, width]."""

    index: int  # among the observation's leaves
    encoder: str
    channels_last: bool
    shape: tuple[int, int, int]
    scale: float | None  # brings its declared bounds into [-1, 1]; None if the values that occur decide
    scale_shape: tuple[int, int, int]  # of those values' ranges: one for each channel, or for each cell
    centered: bool  # whether each pixel's mean is taken off


@dataclass(frozen=True)
class NetworkSpec:
    """All that decides a network's shape: the spaces, the settings, and how each leaf is read."""

    env: EnvSpec
    settings: NetworkSettings
    algo: Any  # the algorithm's settings
    outputs: int = 0  # the width of the head that acts
    images: tuple[Image, ...] = ()
    vectors: tuple[int, ...] = ()  # Box leaves that are flattened and normalised
    categoricals: tuple[int, ...] = ()  # discrete leaves, which become one-hot vectors or stay bits
    import_dirs: tuple[str, ...] = ()  # where a user's encoder is looked for
    own_network: bool = False  # whether the network's class is the user's, and may compute anything
    variant: str = ""  # the algorithm's settings that decide which tensors its trainer has

    @classmethod
    def of(
        cls, spec: EnvSpec, config: Config, outputs: int, variant: str, *, mlp_only: bool
    ) -> "NetworkSpec":
        """Sorts the observation's leaves into images, vectors and categoricals."""
        leaves, settings = spec.observation.leaves, config.network
        images = tuple(image for n, leaf in enumerate(leaves) if (image := _as_image(n, leaf, settings)))
        images = () if mlp_only and settings.encoder == "auto" else images
        if settings.encoder in _MIN_SIDE and not images:
            raise BadInput(
                f"network.encoder = {settings.encoder!r} needs an image, but the observations are "
                f"{spec.observation}. Use auto or mlp."
            )
        if mlp_only and (images or ":" in settings.encoder):
            raise BadInput(
                f"{config.algo.name} trains linear and MLP policies only. "
                "Remove network.encoder, or use --algo ppo."
            )
        rest = [n for n in range(len(leaves)) if n not in {image.index for image in images}]
        vectors = tuple(n for n in rest if leaves[n].kind == "box")
        categoricals, folders = tuple(n for n in rest if n not in vectors), tuple(config.import_dirs)
        own = bool(config.plugin and config.plugin.acts)
        return cls(spec, settings, config.algo, outputs, images, vectors, categoricals, folders, own, variant)

    @property
    def runs_critics(self) -> bool:
        """Whether collectors need the critics too, to work out first priorities."""
        return isinstance(self.algo, CriticSettings) and self.algo.uses_priorities

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The bounds of the actions whose space gives none."""
        return self.algo.action_bounds if isinstance(self.algo, CriticSettings) else None

    @property
    def custom(self) -> bool:
        """Whether the encoder is a user's."""
        return ":" in self.settings.encoder

    @property
    def is_mlp(self) -> bool:
        return not self.images and not self.custom

    @property
    def runs_in_numpy(self) -> bool:
        return self.is_mlp and not self.own_network

    @property
    def shares_trunk(self) -> bool:
        """Whether the value shares the policy's encoder.

        A small network learns better with a critic of its own; a large or recurrent one cannot afford it.
        """
        return not self.is_mlp or self.state_size > 0

    @property
    def vector_size(self) -> int:
        return sum(self.env.observation.leaves[n].size for n in self.vectors)

    @property
    def state_size(self) -> int:
        """The width of the memory, or 0 if there is none."""
        return {"none": 0, "gru": 1, "lstm": 2}[self.settings.memory] * self.settings.memory_size

    def __str__(self) -> str:
        settings, leaves = self.settings, self.env.observation.leaves
        stages = [
            f"{image.encoder} CNN on {leaves[image.index].name or 'the image'} "
            f"({'x'.join(map(str, image.shape))}, from channels {'last' if image.channels_last else 'first'})"
            for image in self.images
        ]
        if self.custom:
            stages = [settings.encoder]
        elif settings.hidden and (len(leaves) > len(self.images) or len(self.images) > 1):
            stages.append(f"MLP {'x'.join(map(str, settings.hidden))} {settings.activation}")
        if self.state_size:
            stages.append(f"{settings.memory.upper()} {settings.memory_size}")
        return " + ".join(stages) or "linear"


def one_hot_offsets(leaf: Leaf) -> np.ndarray:
    """Returns the offsets [size] that turn a discrete leaf's values into its one-hot columns."""
    return np.cumsum(leaf.counts) - leaf.counts - leaf.low.astype(np.int64)


def _as_image(index: int, leaf: Leaf, settings: NetworkSettings) -> Image | None:
    """Returns how a leaf is read as an image, or None if it is not one."""
    if leaf.kind not in ("box", "multi_binary") or not 2 <= len(leaf.shape) <= 4 or settings.encoder == "mlp":
        return None
    last = len(leaf.shape) > 2 and (
        _looks_channels_last(leaf.shape) if settings.channels == "auto" else settings.channels == "last"
    )
    height, width = leaf.shape[-3:-1] if last else leaf.shape[-2:]
    side, peak = min(height, width), float(np.abs([leaf.low, leaf.high]).max())
    encoder, bounded, declared = settings.encoder, leaf.bounded.all(), settings.image_scale == "declared"
    if encoder not in _MIN_SIDE:
        # A small array is more likely a table of features, if it has two dimensions or no bounds.
        picture = not declared and len(leaf.shape) == 3 and side >= _MIN_SIDE["nature"]
        if not (bounded or picture) or side < 3 or (len(leaf.shape) == 2 and side < _MIN_SIDE["nature"]):
            return None
        encoder = "nature" if side >= _MIN_SIDE["nature"] else "board"
    elif side < _MIN_SIDE[encoder]:
        if len(leaf.shape) == 2:
            return None
        raise BadInput(
            f"network.encoder = {encoder!r} needs images of {_MIN_SIDE[encoder]} pixels a side or more, "
            f"not {height}x{width}. Use board or auto, or set network.channels."
        )
    scale = None if not declared else 1 / peak if bounded and peak else 1.0
    shape = (leaf.size // (height * width), height, width)
    # A small board, or one plane of wide numbers, may be a table, whose cells differ in their units.
    table = encoder == "board" or (len(leaf.shape) == 2 and leaf.wire_dtype.itemsize > 1)
    by_cell = table and leaf.size <= 2**14
    centered = settings.image_scale == "centered" and not by_cell
    return Image(index, encoder, last, shape, scale, shape if by_cell else (shape[0], 1, 1), centered)


def _looks_channels_last(shape: tuple[int, ...]) -> bool:
    first, middle, last = shape[-3:]
    if (first == middle) != (middle == last):
        return first == middle  # the two equal sides are the picture
    return last <= first
