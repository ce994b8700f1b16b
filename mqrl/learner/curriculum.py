"""Decides when a curriculum's stage is over."""

from collections.abc import Sequence

from mqrl.config.curriculum import Stage
from mqrl.envs.metrics import EpisodeMetrics, Numbers

# A stage is judged on its last 100 episodes, or on fewer if those are long, as they may cost all of a budget.
LEAST_EPISODES, MOST_EPISODES, ENOUGH_STEPS = 10, 100, 10_000


def why_over(
    stage: Stage,
    steps: int,
    episodes: tuple[Sequence[float], Sequence[float], Sequence[Numbers]],
    metrics: EpisodeMetrics,
) -> str | None:
    """Returns what has ended the stage, or None. `episodes` are its own returns, lengths and metrics."""
    if stage.until_steps and steps >= stage.until_steps:
        return f"{steps:,} steps"
    if not (count := _judged(episodes[1])):
        return None
    returns, lengths, numbers = [*episodes[0]][-count:], [*episodes[1]][-count:], [*episodes[2]][-count:]
    means = {"return": sum(returns) / count, "length": sum(lengths) / count}
    means |= metrics.means(numbers, metrics.kinds) if stage.until_metric else {}
    by_return = {} if stage.until_return is None else {"return": stage.until_return}
    for bars in (by_return, stage.until_metric):
        if bars and all(_meets(means, key, bar) for key, bar in bars.items()):
            met = ", ".join(f"{name} {means[name]:.4g}" for name in (key.removeprefix("-") for key in bars))
            return f"{met} over {count} episodes"
    return None


def _judged(lengths: Sequence[float]) -> int:
    """Returns how many of the last episodes a stage is judged on, or 0 while there are too few."""
    steps = 0.0
    for count, length in enumerate(reversed(lengths), 1):
        steps += length
        if count == MOST_EPISODES or (count >= LEAST_EPISODES and steps >= ENOUGH_STEPS):
            return count
    return 0


def _meets(means: Numbers, key: str, bar: float) -> bool:
    if (mean := means.get(key.removeprefix("-"))) is None:
        return False
    return mean <= bar if key.startswith("-") else mean >= bar
