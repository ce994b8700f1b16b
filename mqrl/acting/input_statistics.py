"""Running statistics of observations, by which a network's inputs are kept near unit size.

New observations are first summarised and then merged, so the work can be split between the ranks of a
learner, or between a learner and the collectors that send it no observations.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mqrl.acting.network_spec import Image, NetworkSpec
from mqrl.wire.spaces import Leaf
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

# A sample is clipped to this many deviations from the mean: its fence. So values of any size still widen
# the deviation until they fit, if they make up over 1 / FENCE**2 of the samples, and rarer ones never do.
FENCE = 30.0
SHIFT_SAMPLES = 64  # fewer might all come from one bad moment
LEAST_DEVIATION = 1e-12  # smaller ones are the rounding errors of float64
FIRST_RELEASE = {"normalizer.least": np.array(1e-8)}  # what stored weights without it were trained with
BACKGROUND_EVERY = 7  # frames, since neighbours are much alike
NEAR_RANGES = 4.0  # a frame whose extremes lie within so many ranges of the usual ones is never wild
OWN_SCALE_BELOW = 1 / 30  # of its channel's range: a cell of a board that varies less is scaled by itself


class Normalizer:
    """Each feature's mean and variance, merged a batch at a time (Chan et al. 1979) and winsorised."""

    def __init__(self, size: int) -> None:
        self.count = np.zeros(())
        self.mean, self.variance = np.zeros(size), np.ones(size)
        self.strays = np.zeros(size)  # how far an otherwise constant feature once was from its value
        self.least = np.array(LEAST_DEVIATION)

    @property
    def deviation(self) -> np.ndarray:
        """Each feature's standard deviation, which is never 0."""
        deviation: np.ndarray = np.maximum(np.sqrt(np.maximum(self.variance, 0)), self._floor(self.mean))
        return deviation

    def winsorize(
        self, samples: np.ndarray, least: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Clips [N, size] samples to the fence. Returns them, each feature's fence, and its new stray.

        A feature with no variance yet is fenced by its median distance from its usual value. One distance
        alone might be wild, so it is only remembered, as a stray, and the fence is 0. A feature that most
        samples have beyond its fence has shifted, and is fenced by their median. `least` is a lower bound on
        each feature's deviation.
        """
        centre = self.mean if self.count else np.sort(samples, axis=0)[(len(samples) - 1) // 2]
        floor, distance = self._floor(centre), np.abs(samples - centre)
        deviation = np.maximum(self.deviation if self.count else floor, least)
        fence, strays = FENCE * deviation, np.zeros(len(centre))
        if not (beyond := distance > fence).any():
            return samples, fence, strays
        if len(new := np.flatnonzero(beyond.any(axis=0) & (deviation <= floor))):
            ranked = np.sort(np.vstack([distance[:, new], self.strays[new]]), axis=0)
            moves = np.count_nonzero(ranked > floor[new], axis=0)
            median = ranked[len(ranked) - 1 - moves // 2, np.arange(len(new))]
            fence[new], strays[new] = FENCE * median * (moves > 1), median * (moves == 1)
        if len(samples) >= SHIFT_SAMPLES and (shifted := beyond.mean(axis=0) > 0.5).any():
            fence[shifted] = FENCE * np.median(distance[:, shifted], axis=0)
        # What is not finite stays so, for the learner to refuse.
        cut = np.where(np.isfinite(samples), samples.clip(centre - fence, centre + fence), samples)
        return cut, fence, strays

    def merge(
        self, count: float, mean: np.ndarray, variance: np.ndarray, strays: np.ndarray | int = 0
    ) -> None:
        """Adds the mean and variance of `count` samples that `winsorize` has clipped."""
        share, shift = count / (self.count + count), mean - self.mean
        # Not `+=`: that would round a tiny first variance away, against the 1 that it starts from.
        self.variance[:] = (1 - share) * (self.variance + share * shift**2) + share * variance
        self.mean += share * shift
        self.count += count
        np.maximum(self.strays, strays, out=self.strays)

    def _floor(self, mean: np.ndarray) -> np.ndarray:
        """Returns the least deviation, so that float32's rounding of a constant does not become a signal."""
        floor: np.ndarray = np.maximum(1e-6 * np.abs(mean), self.least)
        return floor


class ImageRange:
    """The lowest and highest values that an image's channels have shown, or on a board, its cells.

    A frame is left out if its extremes are wild: far outside both the range, and those of other frames.
    """

    def __init__(self, image: Image) -> None:
        self.image = image
        self.extremes = Normalizer(2 * image.shape[0])  # of each frame: its channels' lows, then their highs
        self.bounds = np.zeros((2, *image.scale_shape))
        self.background = np.zeros(image.shape if image.centered else 0)  # each pixel's mean

    @property
    def summary_size(self) -> int:
        return 3 * len(self.extremes.mean) + self.bounds.size + self.background.size

    def summarize(self, pixels: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Returns a flat summary of frames [N, ...] for `merge`, and a wild value if there is one."""
        image, (channels, height, width) = self.image, self.image.shape
        if image.channels_last:  # rows first, as NumPy is slow to reduce along a short last axis
            rows = pixels.reshape(len(pixels), -1, height, width, pixels.shape[-1])
            ends = [rows.min(axis=2).min(axis=2), rows.max(axis=2).max(axis=2)]
            pixels = np.moveaxis(rows, -1, 2)
        else:
            planes = pixels.reshape(len(pixels), channels, -1)
            ends = [planes.min(axis=2), planes.max(axis=2)]
        found = np.concatenate([end.reshape(-1, channels) for end in ends], axis=1, dtype=np.float64)
        # Frames often share their extremes, so a few times the channel's range must count as near.
        low, high = np.median(found, axis=0).reshape(2, -1)
        width = np.maximum(np.ptp(self.bounds, axis=(0, 2, 3)), high - low)
        cut, fence, strays = self.extremes.winsorize(found, np.tile(width, 2) * NEAR_RANGES / FENCE)
        sound = cut == found

        if image.scale_shape == image.shape:
            lows = highs = pixels.reshape(-1, *image.shape)
        else:
            lows, highs = np.split(found[..., None, None], 2, axis=1)
        bounds = self.bounds.copy() if self.extremes.count else np.full_like(self.bounds, np.nan)
        kept = (sound[:, :channels] & sound[:, channels:])[..., None, None]
        for side, values, extreme in zip(bounds, (lows, highs), (np.fmin, np.fmax), strict=True):
            extreme(side, extreme.reduce(values if kept.all() else np.where(kept, values, np.nan)), out=side)
        usual = np.median(cut, axis=0).reshape(2, channels, 1, 1) if np.isnan(bounds).any() else 0
        bounds = np.where(np.isnan(bounds), usual, bounds)
        summary, wild = [moments_of(cut), strays, bounds], _wildest(found, cut, fence)
        if image.centered:
            frames = pixels[np.flatnonzero(sound.all(axis=1))[::BACKGROUND_EVERY]]
            summary.append(frames.mean(axis=0, dtype=np.float64) if len(frames) else self.background)
        return np.concatenate([part.ravel() for part in summary]), wild and wild[1]

    def merge(self, count: float, summary: np.ndarray) -> None:
        extremes, rest = np.split(summary, [3 * len(self.extremes.mean)])
        bounds, background = np.split(rest, [self.bounds.size])
        low, high = bounds.reshape(self.bounds.shape)
        if self.extremes.count:
            low, high = np.minimum(low, self.bounds[0]), np.maximum(high, self.bounds[1])
        self.bounds[:] = low, high
        self.extremes.merge(count, *extremes.reshape(3, -1))
        change = background.reshape(self.background.shape) - self.background
        self.background += change * count / self.extremes.count

    def offset_and_scale(self) -> np.ndarray:
        """Returns what brings the range into [-1, 1]. If it includes 0, as of an empty cell, that stays 0.

        Or the offset is the background, which would otherwise drown what moves in front of a fixed camera.
        """
        low, high = self.bounds
        if self.image.centered:
            least = np.maximum(1e-6 * np.abs(high), LEAST_DEVIATION)
            return np.stack(np.broadcast_arrays(self.background, 1 / np.maximum(high - low, least)))
        channel = _into_unit_range(low.min(axis=(1, 2), keepdims=True), high.max(axis=(1, 2), keepdims=True))
        drowned = (high > low) & ((high - low) * channel[1] < OWN_SCALE_BELOW)
        return np.where(drowned, _into_unit_range(low, high), channel)


class InputStatistics:
    """The statistics of all a network's inputs: a normaliser for its vectors, and a range for each image."""

    def __init__(self, net_spec: NetworkSpec) -> None:
        self._leaves = net_spec.env.observation.leaves
        self._vectors = net_spec.vectors if net_spec.settings.normalize_obs else ()
        self._normalizer = Normalizer(net_spec.vector_size)
        self._ranges = [ImageRange(image) for image in net_spec.images if image.scale is None]
        self._reported: set[str] = set()

    @property
    def needed(self) -> list[int]:
        """The numbers of the leaves that it reads."""
        return [*self._vectors, *(own.image.index for own in self._ranges)]

    @property
    def has_mean(self) -> bool:
        """Whether it normalises vectors, and has counted some."""
        return bool(self._normalizer.count)

    def blank_summary(self) -> Tensors:
        """Returns zeros in the shapes of a summary."""
        size, pictures = len(self._normalizer.mean), sum(own.summary_size for own in self._ranges)
        return {"observations": np.zeros((2, size)), "strays": np.zeros(size), "pictures": np.zeros(pictures)}

    def summarize(self, leaves: Mapping[int, np.ndarray], *, demonstrated: bool = False) -> Tensors:
        """Summarises one or more samples [N, ...] of each `needed` leaf. It changes no statistic.

        `demonstrated` ones are counted only once, so their fence cannot wait to widen. And a good controller
        spends most steps at its set point, beside which all its work would look wild.
        """
        summary = self.blank_summary()
        with np.errstate(invalid="ignore"):  # a collector may hold a NaN, for the learner to refuse
            if self._vectors:
                flat = [leaves[n].reshape(len(leaves[n]), -1) for n in self._vectors]
                samples = np.concatenate(flat, axis=1, dtype=np.float64)
                least = _reach(samples) / FENCE if demonstrated else 0
                cut, fence, summary["strays"] = self._normalizer.winsorize(samples, least)
                if cut is not samples and (wild := _wildest(samples, cut, fence)):
                    self._report(self._feature_name(wild[0]), wild[1])
                summary["observations"] = moments_of(cut)
            pictures = [own.summarize(leaves[own.image.index]) for own in self._ranges]
        for own, (_, value) in zip(self._ranges, pictures, strict=True):
            if value is not None:
                self._report(self._leaves[own.image.index].label(), value)
        return summary | ({"pictures": np.concatenate([flat for flat, _ in pictures])} if pictures else {})

    def merge(self, count: float, summary: Mapping[str, np.ndarray]) -> None:
        """Adds a summary of `count` samples to the statistics."""
        if self._vectors:
            mean, variance = summary["observations"]
            self._normalizer.merge(count, mean, variance, summary.get("strays", 0))
        start = 0
        for own in self._ranges:
            own.merge(count, summary["pictures"][start : (start := start + own.summary_size)])

    def buffers(self) -> Tensors:
        """Returns the offsets and scales, under the names of the buffers of `nets.inputs.Inputs`."""
        buffers = {f"range_{own.image.index}": own.offset_and_scale() for own in self._ranges}
        own = self._normalizer
        return buffers | ({"mean": own.mean, "scale": 1 / own.deviation} if self._vectors else {})

    def arrays(self) -> Tensors:
        """Returns the live arrays, by their stored names."""
        arrays = {f"normalizer.{name}": array for name, array in vars(self._normalizer).items()}
        for own in self._ranges:
            named = {**vars(own.extremes), "bounds": own.bounds}
            named |= {"background": own.background} if own.image.centered else {}
            arrays |= {f"normalizer.image.{own.image.index}.{name}": array for name, array in named.items()}
        return arrays

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        stored = {"normalizer.strays": 0, **FIRST_RELEASE, **arrays}
        for name, array in self.arrays().items():
            array[...] = stored[name]

    def _feature_name(self, column: int) -> str:
        leaves: Sequence[Leaf] = [self._leaves[n] for n in self._vectors]
        for leaf in leaves:
            if column < leaf.size:
                break
            column -= leaf.size
        return leaf.label(column)

    def _report(self, name: str, value: float) -> None:
        """Warns of a wild value, once for each of the first few features that have one."""
        if name not in self._reported and len(self._reported) < 3:
            self._reported.add(name)
            log.warning(
                "The environment gave a wild value: %s was %g, far outside all others so far. "
                "Inputs are scaled by such values only if they keep coming.",
                name, value,
            )  # fmt: skip


def moments_of(samples: np.ndarray) -> np.ndarray:
    """Returns the mean and variance [2, size] of samples [N, size]."""
    mean = np.einsum("ij->j", samples) / len(samples)  # several times faster than mean() on narrow arrays
    centred = samples - mean
    return np.stack([mean, np.einsum("ij,ij->j", centred, centred) / len(samples)])


def _reach(samples: np.ndarray) -> np.ndarray:
    """Returns how far from its median each feature goes, but for samples too rare to widen a fence."""
    distance = np.abs(samples - np.median(samples, axis=0))
    reach: np.ndarray = np.quantile(distance, 1 - FENCE**-2, axis=0, method="lower")
    return reach


def _wildest(samples: np.ndarray, cut: np.ndarray, fence: np.ndarray) -> tuple[int, float] | None:
    """Returns the column and value of the sample furthest out, if it is over ten fences beyond its own."""
    excess = np.nan_to_num(np.abs(samples - cut) / np.where(fence > 0, fence, math.inf), posinf=0)
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    return (int(column), float(samples[row, column])) if excess[row, column] > 10 else None


def _into_unit_range(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Returns the offset and the scale that bring a range into [-1, 1], with the offset nearest to 0."""
    offset = np.clip(0, low, high)
    reach = np.maximum(np.maximum(high - offset, offset - low), 1e-6 * np.abs(offset))
    return np.stack([offset, 1 / np.maximum(reach, LEAST_DEVIATION)])
