"""Opens a sweep: tries its file on this host, and records the plan or holds the file to the recorded one."""

import json
import logging
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from mqrl.algorithms import algorithm_of
from mqrl.config.imports import SourceFile
from mqrl.config.packages import is_installed, require_for_role, require_tracker
from mqrl.config.settings import Config
from mqrl.config.tables import differences, flatten
from mqrl.errors import BadInput, MqrlError, indented
from mqrl.fleet.choosing import Answer, probe_and_choose
from mqrl.fleet.claims import creation_lock
from mqrl.fleet.location import RunLocation
from mqrl.fleet.revising import Revised, revise
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import check_variants, environment_code, training_code, with_choices
from mqrl.run.catalog import is_sweep, run_names
from mqrl.run.configure import NAME
from mqrl.run.record import Record
from mqrl.store import Store
from mqrl.store.layout import RunStore
from mqrl.sweeps.file import MAX_TRIALS, Space, SweepFile, size_of
from mqrl.sweeps.stored import Plan, StoredSweep
from mqrl.training.host import host_has_gpu

log = logging.getLogger(__name__)

# A space may hold impossible configs and crashing ones. It is refused only if so many in a row are.
MOST_DRAWS, MOST_PROBES = 100, 10
LONGEST_NAME = 56  # which leaves room for a trial's number


def open_sweep(location: RunLocation, file: SweepFile) -> tuple[StoredSweep, list[SourceFile]]:
    """Returns the sweep, recorded if it is new, and this host's copies of the user's files.

    A mistake that every trial would meet is raised here, before anything is written.
    """
    store, name = location.store, str(location.run)
    if len(name) > LONGEST_NAME:
        raise BadInput(f"A sweep's name has at most {LONGEST_NAME} characters. Give a shorter --run.")
    store.check()
    if sweep := StoredSweep.open(store, name):
        _require_same_file(sweep, file)
        if len(sweep.results) >= trials_in(sweep, file):
            return sweep, []
    require_for_role("learner")
    if file.space != {} and not is_installed("optuna"):
        raise BadInput(
            "A search needs mqrl's extra `optuna`, which is not installed here. "
            "From the mqrl checkout: pip install '.[optuna]'."
        )
    replace(location, run=f"{name}-0").check("learner")
    with Supervisor() as supervisor:
        asked, chosen, code = _try_out(file, store, sweep.plan.algo if sweep else None, supervisor)
        if not sweep:
            plan = _plan(file, asked, chosen, code)
            with creation_lock(RunStore(store, name), supervisor.pause):
                sweep = StoredSweep.open(store, name) or _record(StoredSweep(store, name, plan), chosen)
            _require_same_file(sweep, file)
    require_same_code(sweep, ((own.name, own.sha256) for own in code))
    return sweep, code


def trials_in(sweep: StoredSweep, file: SweepFile) -> int:
    """Returns how many trials the sweep has. A file that asks for fewer cannot take back what has begun."""
    return sweep.plan.seeds * max(file.configs_in(sweep.plan.space), max(sweep.configs, default=-1) + 1)


def config_of(sweep: StoredSweep, file: SweepFile, trial: int) -> dict[str, Any]:
    """Returns all that a trial's run is given, as a config file would hold it."""
    return file.config(_with_algorithm(sweep.settings(trial), sweep.plan.algo))


def require_same_code(sweep: StoredSweep, files: Iterable[tuple[str, str]]) -> None:
    """Raises if one of these files, each a name and a hash, is not as the sweep began with it."""
    first = sweep.plan.code
    if edited := sorted(name for name, sha256 in files if first.get(name, sha256) != sha256):
        raise BadInput(
            f"{', '.join(edited)} changed after the sweep {sweep.name!r} began, so more trials could not be "
            "compared with the earlier ones. Undo the edit and repeat the command, or pick another --run."
        )


def _with_algorithm(settings: Mapping[str, Any], algo: str | None) -> dict[str, Any]:
    return {**({NAME: algo} if algo else {}), **settings}


def _require_same_file(sweep: StoredSweep, file: SweepFile) -> None:
    if changes := differences(sweep.plan.file, file.identity):
        raise BadInput(
            f"The sweep {sweep.name!r} began with other settings (then -> now):"
            f"{indented(f'{key}: {text}' for key, text in changes.items())}\n"
            "Only sweep.trials, sweep.parallel and sweep.prune may change. Undo these, or pick another --run."
        )


def _try_out(
    file: SweepFile, store: Store, algo: str | None, supervisor: Supervisor
) -> tuple[Revised, Revised, list[SourceFile]]:
    """Finds a config that works here. Returns it before and after the probe's choices, and its code."""
    failures = []
    for asked in islice(_possible_configs(file, store, algo), MOST_PROBES):
        _require_fit(asked.config, file)
        try:
            chosen, found = probe_and_choose(asked, supervisor)
            _require_trainable(chosen.config, found, supervisor)
        except MqrlError as error:
            failures.append(error)
            continue
        of_task = environment_code(chosen.config, found["imported"] if found else ())
        return asked, chosen, [*of_task, *training_code(chosen.config, of_task)]
    raise failures[0]


def _require_trainable(config: Config, found: Answer | None, supervisor: Supervisor) -> None:
    """Raises what each trial would meet after its probe. This host would fail them all, for good."""
    if config.learner.device == "cuda" and not host_has_gpu():
        raise BadInput("learner.device is cuda, but this host has no GPU. Run the sweep on one that has.")
    if found:
        config, spec = with_choices(config, found)
        Record.first(config, spec, found["weights"]).check_sizes()
        check_variants(config, spec, supervisor)


def _possible_configs(file: SweepFile, store: Store, algo: str | None) -> Iterator[Revised]:
    """Yields configs of the user's space whose settings are valid. Raises if it finds none."""
    rng, space, refusals = random.Random(0), file.space or {}, []
    draws = ({key: _example(own, rng) for key, own in space.items()} for _ in range(MOST_DRAWS))
    distinct = {json.dumps(settings): settings for settings in draws}
    for settings in distinct.values():
        try:
            table = file.config(_with_algorithm(settings, algo))
            yield revise(table["env"]["target"], table, None, store=store)
        except BadInput as error:
            refusals.append(error)
    if len(refusals) == len(distinct):
        raise refusals[0]


def _example(dimension: Mapping[str, Any], rng: random.Random) -> Any:
    """Draws a value. Between whole bounds it is whole, as the setting may take no other."""
    if "choices" in dimension:
        return rng.choice(dimension["choices"])
    low, high = dimension["low"], dimension["high"]
    value = (
        math.exp(rng.uniform(math.log(low), math.log(high))) if dimension["log"] else rng.uniform(low, high)
    )
    return type(low + high)(round(value)) if low % 1 == high % 1 == 0 else value


def _require_fit(config: Config, file: SweepFile) -> None:
    """Refuses a config that could be trained, but not as a trial."""
    if config.external:
        raise BadInput("A sweep needs a Python environment, since it cannot start an outside simulator.")
    stop = config.stop
    if not (stop.steps or stop.minutes or (file.space == {} and stop.target_return is not None)):
        raise BadInput(
            "Trials need a limit that a poor one meets too. Give --steps or --minutes, "
            "or add a line such as steps = 200_000 under [stop]."
        )
    for tracker in config.track.names:
        require_tracker(tracker)


def _plan(file: SweepFile, asked: Revised, chosen: Revised, code: list[SourceFile]) -> Plan:
    config, settings = chosen.config, file.settings
    space = _default_space(file, config) if file.space is None else _with_types(file.space, asked.config)
    if settings.method == "grid" and (size := size_of(space)) > MAX_TRIALS:
        ranges = [key for key, own in space.items() if size_of({key: own}) == math.inf]
        raise BadInput(
            f"A grid cannot cover the range of {ranges[0]}. List its choices, or use another sweep.method."
            if ranges
            else f"The grid has {size:,.0f} configs, over the limit of {MAX_TRIALS:,}."
        )
    algo = config.algo.name if asked.given.is_open and NAME not in space else None
    curves = "training" if NAME not in space and _training_shows_the_score(config) else "evaluator"
    search = file.identity, space, settings.method, config.seed, settings.seeds, config.eval.metric
    return Plan(*search, algo, curves, {own.name: own.sha256 for own in code})


def _training_shows_the_score(config: Config) -> bool:
    """Whether training episodes tell how a run will score. Not if they explore, or play another task."""
    other_task = config.eval.kwargs or config.table().get("curriculum", {}).get("stages")
    return not (other_task or (config.judged and config.eval.enabled) or config.eval.metric_key == "length")


def _default_space(file: SweepFile, config: Config) -> Space:
    """Returns the algorithm's space, without the settings that the file gives."""
    given, usual = [f"{key}." for key in flatten(file.table)], algorithm_of(config).search_space
    space = {key: usual[key] for key in sorted(usual) if not any(own.startswith(f"{key}.") for own in given)}
    if not space:
        raise BadInput(
            f"{file.path} fixes all that a sweep of {config.algo.name} would search: {', '.join(usual)}. "
            "Remove some of those, or give a sweep.space."
        )
    return space


def _with_types(space: Space, example: Config) -> Space:
    """Gives each range's bounds the type of its setting, so that 0 to 1 or 1e3 to 1e5 mean what they say.

    `example` has a value from each range. An argument of the environment keeps the type that is written.
    """
    values, typed = flatten(example.table()), dict(space)
    for key, own in space.items():
        if "choices" not in own:
            kind = int if type(values.get(key)) is int else float
            typed[key] = own | {"low": kind(own["low"]), "high": kind(own["high"])}
    return typed


def _record(sweep: StoredSweep, chosen: Revised) -> StoredSweep:
    own = re.compile(rf"{re.escape(sweep.name)}(-\d+)?")
    if taken := [name for name in run_names(sweep.store) if own.fullmatch(name)]:
        raise BadInput(
            f"The sweep {sweep.name!r} needs that name, and {sweep.run(0)}, {sweep.run(1)} and so on for its "
            f"trials, but {sweep.store.url} has a run {taken[0]!r}. Pick another --run."
        )
    for other in sweep.store.folders():
        short, long = sorted((sweep.name, other), key=len)
        if re.fullmatch(rf"{re.escape(short)}-\d+", long) and is_sweep(sweep.store, other):
            raise BadInput(
                f"{sweep.store.url} has a sweep {other!r}, and {long!r} would also name a trial of "
                f"{short!r}. Pick another --run."
            )
    sweep.write_plan()
    if sweep.plan.algo:
        log.info("Chose %s for all trials, as %s.", sweep.plan.algo, chosen.origins.chosen[NAME])
    return sweep
