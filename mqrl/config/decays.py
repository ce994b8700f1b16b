"""Learning rates that decay to 0. A run that goes on beyond the decay would spend steps and learn nothing."""

from collections.abc import Iterator

from mqrl.config.origins import Key, Origins
from mqrl.config.schedule import Schedule
from mqrl.config.settings import Config
from mqrl.config.tables import Table


def zero_points(config: Config) -> dict[str, int]:
    """By setting, the steps from which a rate that was above 0 stays at 0."""
    points = {}
    for key, rate in _rates(config):
        if rate.kind == "piecewise" and not rate.points[-1][1]:
            if above := [n for n, (_, value) in enumerate(rate.points) if value]:
                points[".".join(key)] = int(rate.points[above[-1] + 1][0])
        elif rate.steps and rate.start and not rate.end:
            points[".".join(key)] = rate.steps
    return points


def stretched(config: Config, origins: Origins) -> dict[str, int]:
    """The new length of each decay to 0 that took its length from `--steps`, where that has since grown."""
    limit = config.stop.steps or 0
    return {
        ".".join((*key, "steps")): limit
        for key, rate in _rates(config)
        if rate.steps and rate.steps < limit and not rate.end and not origins.gave((*key, "steps"))
    }


def chosen_lengths(config: Config) -> set[Key]:
    """For an older record, which does not say who gave what: the decays whose length is not `--steps`."""
    return {(*key, "steps") for key, rate in _rates(config) if rate.steps not in (None, config.stop.steps)}


def _rates(config: Config) -> Iterator[tuple[Key, Schedule]]:
    """A user's own algorithm is read from its table, since a stored config does not import it."""
    table = config.table()
    tables: dict[Key, Table] = {("algo",): table["algo"]}
    tables |= {("policies", name, "algo"): own["algo"] for name, own in table["policies"].items()}
    for parents, algo in tables.items():
        for name, value in algo.items():
            if name in ("lr", "critic_lr") and isinstance(value, dict):
                yield (*parents, name), Schedule.model_validate(value)
