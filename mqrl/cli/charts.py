"""`mqrl plot` and `mqrl events`, which draw a run's charts and copy them for TensorBoard."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from mqrl.api.files import replacing, user_path
from mqrl.api.terminal import say
from mqrl.cli import options as o
from mqrl.cli.marks import Mark, draw_marks, read_marks
from mqrl.cli.options import Runs
from mqrl.cli.output import one_line, print_result
from mqrl.cli.sweep_chart import draw_sweep
from mqrl.errors import BadInput, nearest
from mqrl.fleet.location import RunLocation
from mqrl.run.catalog import RawRecord, latest_revision, read_raw_record
from mqrl.run.record import Record, open_run
from mqrl.run.stored.events import event_keys, read_events
from mqrl.store import Missing, Store, open_store
from mqrl.store.layout import RunStore
from mqrl.sweeps.comparing import differing_settings, seed_groups, settings_text
from mqrl.sweeps.stored import StoredSweep

TRAINING, EVALUATION, SECONDS = "episodes/return", "eval/return", "pipeline/seconds"
SAMPLED = "eval/sampled/return"
DEMONSTRATOR = "demos/return"
RATING = "league/rating"
MAX_POLICIES = 21  # the most that colours and dashes can tell apart
MOST_CONFIGS = 7  # the best of a sweep, whose curves are drawn
BAND_POINTS, RESAMPLES = 200, 2000

_FORMATS = (".png", ".svg", ".pdf")
_LEGENDS = {
    TRAINING: "training (last 100 episodes)",
    EVALUATION: "evaluator (fixed seeds)",
    SAMPLED: "evaluator, with sampled actions",
    DEMONSTRATOR: "demonstrator",
}
_AXES = {RATING: "Elo rating of the champion"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.")

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d{10}")


def plot(
    file: Annotated[str, Argument(metavar="FILE.png", help="Or .svg or .pdf.", show_default=False)],
    tag: Annotated[
        str | None, Option("--tag", metavar="TAG", help="Another chart than the return, as train/entropy.")
    ] = None,
    x: Annotated[str, Option("--x", metavar="steps|seconds", help="The horizontal axis.")] = "steps",
    run: Runs = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Draw learning curves, with seeds as one curve and a band; or a sweep's scores against its settings."""
    if (x := x.strip().lower()) not in ("steps", "seconds"):
        raise BadInput(f"--x is steps or seconds, not {x[:40]!r}.")
    location = RunLocation.of(next(iter(run or ()), None), redis, store)
    if location.run and len(run or ()) < 2 and not tag and x == "steps":
        sweep = StoredSweep.open(location.store, location.run)
        if sweep and sweep.plan.space:
            with replacing(file, _FORMATS) as draft:
                trials = draw_sweep(sweep, draft)
            result = {
                "file": str(user_path(file)),
                "x": "settings",
                "curves": [],
                "bands": [],
                "marks": [],
                "trials": trials,
            }
            print_result(f"Wrote {file}.", result, as_json=as_json)
            return
    runs = open_runs(run, redis, store, MOST_CONFIGS)
    tags = [tag.strip()] if tag else _usual_tags([record for _, record in runs])
    with replacing(file, _FORMATS) as draft:
        curves = read_curves([objects for objects, _ in runs], tags, seconds=x == "seconds")
        drawn = [(objects, record) for objects, record in runs if any(c.run == objects.run for c in curves)]
        records = {objects.run: raw for objects, _ in drawn if (raw := read_raw_record(objects))}
        groups = _labelled_groups(records)
        bands = [band for names in groups.values() if (band := band_of(curves, names, tags[0]))]
        marks = [mark for objects, _ in drawn for mark in read_marks(objects, seconds=x == "seconds")]
        draw(curves, draft, _title(drawn), seconds=x == "seconds", groups=groups, bands=bands, marks=marks)
    for objects, _ in runs:
        if all(curve.run != objects.run for curve in curves):
            say(f"The run {objects.run!r} has no {tags[0]} yet, and is left out.")
    result = {"file": str(user_path(file)), "x": x, "curves": [asdict(curve) for curve in curves]}
    result |= {"bands": [asdict(band) for band in bands], "marks": [asdict(mark) for mark in marks]}
    print_result(f"Wrote {file}.", result, as_json=as_json)


def events(
    folder: Annotated[str, Argument(metavar="DIR", help="A local folder.", show_default=False)],
    run: Runs = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Copy the TensorBoard event files to a folder. Run it again to get what is new."""
    if "://" in folder or not folder.strip():
        raise BadInput("DIR is the local folder to copy to. The store to copy from goes in --store.")
    runs = open_runs(run, redis, store)
    copy = open_store(user_path(folder))
    copy.check()
    counts = [_mirror(objects, record, copy) for objects, record in runs]
    files, fetched = map(sum, zip(*counts, strict=True))
    text = (
        f"{folder} has {files:,} event files; {fetched:,} are new or changed. "
        f"See them with: tensorboard --logdir {quote(folder)}"
    )
    print_result(text, {"folder": copy.url, "files": files, "fetched": fetched}, as_json=as_json)


@dataclass(frozen=True)
class Curve:
    """The points of one chart of one run."""

    run: str
    tag: str
    x: list[float]
    y: list[float]


@dataclass(frozen=True)
class Band:
    """The mean of one chart over several seeds, with its 95% bootstrap interval."""

    runs: list[str]
    tag: str
    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]


def band_of(curves: Sequence[Curve], runs: Sequence[str], tag: str) -> Band | None:
    """Returns the band of these runs, or None unless there are several whose curves overlap.

    It spans only what all of them do. Further on it would be the mean of those that happened to last.
    """
    own = [curve for curve in curves if curve.run in runs and curve.tag == tag]
    if len(own) < 2 or (first := max(c.x[0] for c in own)) >= (last := min(c.x[-1] for c in own)):
        return None
    x = np.linspace(first, last, BAND_POINTS)
    values = np.array([np.interp(x, curve.x, curve.y) for curve in own])  # [seeds, points]
    draws = np.random.default_rng(0).multinomial(len(own), [1 / len(own)] * len(own), RESAMPLES)
    low, high = np.percentile(draws @ values / len(own), [2.5, 97.5], axis=0)
    return Band([c.run for c in own], tag, x.tolist(), values.mean(0).tolist(), low.tolist(), high.tolist())


def read_curves(runs: Sequence[RunStore], tags: Sequence[str], *, seconds: bool) -> list[Curve]:
    """Returns the curves that have points.

    Seconds are the learner's own, so time between resumes is left out.
    """
    curves, known = [], set[str]()
    for objects in runs:
        rows = [row for role in ("learner", "evaluator") for row in read_events(objects, role)]
        known.update(tag for row in rows for tag in row["scalars"])
        clock = [(0, 0.0), *((r["step"], r["scalars"][SECONDS]) for r in rows if SECONDS in r["scalars"])]
        for tag in tags:
            if points := sorted((r["step"], r["scalars"][tag]) for r in rows if tag in r["scalars"]):
                x, y = np.array([(0, points[0][1]), *points] if tag == DEMONSTRATOR else points).T
                if seconds:
                    times = np.array(sorted(clock)).T
                    x = np.interp(x, times[0], times[1])
                curves.append(Curve(objects.run, tag, x.tolist(), y.tolist()))
    if curves:
        return curves
    names = ", ".join(repr(objects.run) for objects in runs)
    if not known:
        raise BadInput(f"There are no charts of {names} yet. They come after a few seconds of training.")
    why = "No episode has ended yet; choose a --tag. " if tags[0] == TRAINING else ""
    hint = nearest("" if why else tags[0], sorted(known))
    raise BadInput(f"There is no {tags[0]!r} in the charts of {names}. {why}{hint}")


def draw(
    curves: Sequence[Curve],
    file: Path,
    title: str,
    *,
    seconds: bool,
    groups: Mapping[str, Sequence[str]],
    bands: Sequence[Band],
    marks: Sequence[Mark] = (),
) -> None:
    """Draws the curves to a file, in a colour for each group of runs. `groups` has those by their labels.

    The evaluator's few scores are dots, the rest lines. A band stands for its runs as far as it reaches.
    """
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    by_policy = all(c.tag.startswith("policies/") for c in curves) and len({c.tag for c in curves}) > 1
    if by_policy:  # drawn as if each were a run
        curves = [
            replace(c, run=c.tag.removeprefix("policies/").rpartition("/")[0], tag=TRAINING) for c in curves
        ]
        groups = {curve.run: [curve.run] for curve in curves}
    tags = list(dict.fromkeys(curve.tag for curve in curves))
    places = {run: n for n, names in enumerate(groups.values()) for run in names}
    figure = Figure(figsize=(8, 4.8), dpi=150, layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1))
    axes = figure.subplots()

    def style(tag: str, run: int | None) -> dict[str, Any]:
        colour = "#555555" if run is None else _COLOURS[run % len(_COLOURS)]
        if tag == DEMONSTRATOR:
            return {"color": colour, "linestyle": (0, (6, 3)), "linewidth": 1.0, "marker": ""}
        if tag in (EVALUATION, SAMPLED, RATING):
            shape = "^" if tag == SAMPLED else "o"
            dots = {"marker": shape, "markersize": 4.5, "markerfacecolor": "white", "markeredgewidth": 1.3}
            return {"color": colour, "linestyle": ":", "linewidth": 0.9, "zorder": 3, **dots}
        return {"color": colour, "linestyle": _DASHES[(run or 0) // len(_COLOURS) % 3], "linewidth": 1.8}

    band_by_run = {run: band for band in bands for run in band.runs}
    for band in bands:
        line = style("", places[band.runs[0]])
        axes.fill_between(band.x, band.low, band.high, color=line["color"], alpha=0.2, linewidth=0)
        axes.add_line(Line2D(band.x, band.y, **line))
    for curve in curves:
        if (own := band_by_run.get(curve.run)) and own.tag == curve.tag:
            x = [own.x[-1], *(later for later in curve.x if later > own.x[-1])]
            thin: dict[str, Any] = style("", places[curve.run]) | {"linewidth": 0.7, "alpha": 0.6}
            if x[-1] > 1.02 * x[0]:  # runs with one limit end a little apart
                axes.add_line(Line2D(x, np.interp(x, curve.x, curve.y), **thin))
            continue
        look: dict[str, Any] = {
            "marker": "." if len(curve.x) == 1 else "",
            "markevery": max(len(curve.x) // 60, 1),
        }
        look |= style(curve.tag, places[curve.run]) | (
            {"linestyle": ""} if own and curve.tag != DEMONSTRATOR else {}
        )
        axes.add_line(Line2D(curve.x, curve.y, **look))
    axes.autoscale()
    draw_marks(axes, marks, lambda run: style("", places.get(run) if len(places) > 1 else None)["color"])

    keys = {label: style("", n) for n, label in enumerate(groups)} if len(places) > 1 else {}
    keys |= {_LEGENDS[tag]: style(tag, None if len(places) > 1 else 0) for tag in tags if tag in _LEGENDS}
    if bands:
        keys["95% bootstrap interval of the mean"] = {"color": "#555555", "alpha": 0.2, "linewidth": 9}
    if keys:
        handles = [Line2D([], [], **look) for look in keys.values()]
        columns = min(len(keys), max(100 // (max(map(len, keys)) + 8), 1))
        legend = figure.legend(handles, list(keys), loc="outside lower center", ncols=columns, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False, wrap=True)
    axes.set_xlabel("seconds of training" if seconds else "environment steps")
    axes.set_ylabel("return" if tags[0] in _LEGENDS else _AXES.get(tags[0], tags[0]), parse_math=False)
    if not seconds:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(color="#E4E4E4", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)


def _labelled_groups(records: Mapping[str, RawRecord]) -> dict[str, list[str]]:
    """Gathers the seeds of each config, under a label that has their names and what sets them apart."""
    settings, groups = differing_settings(records), {}
    for names in seed_groups(records):
        label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]} ({len(names)} seeds)"
        own = settings_text({k: v for k, v in settings[names[0]].items() if not k.startswith("stop.")})
        groups[f"{label}: {one_line(own, 60)}" if own else label] = names
    return groups


def _usual_tags(records: list[Record]) -> list[str]:
    """Returns the charts to draw by default. In self-play that is the rating, as returns stay near a draw."""
    if all(record.config.selfplay.enabled for record in records):
        return [RATING]
    if len(records) == 1 and 1 < len(records[0].mapping) <= MAX_POLICIES:
        return [f"policies/{name}/return" for name in records[0].mapping]
    return [TRAINING, EVALUATION, SAMPLED, DEMONSTRATOR]


def _title(runs: list[tuple[RunStore, Record]]) -> str:
    def short(path: str) -> str:
        return path.rpartition("/")[2] if ".py:" in path else path

    targets = ", ".join(dict.fromkeys(short(record.config.env.target) for _, record in runs))
    objects, record = runs[0]
    return targets if len(runs) > 1 else f"{objects.run}: {short(record.config.algo.name)} on {targets}"


def _mirror(objects: RunStore, record: Record, copy: Store) -> tuple[int, int]:
    """Copies a run's event files to `RUN/ROLE/`.

    Returns how many there are, and how many were new or changed.
    """
    run, marker = objects.run, f"{objects.run}/run-id"
    sources = {f"{run}/{key.removeprefix(f'{run}/tensorboard/')}": key for key in event_keys(objects)}
    held = [key for key in copy.keys(run) if _EVENT_FILE.fullmatch(key.rpartition("/")[2])]
    if _read(copy, marker) not in (None, record.id.encode()):  # of an earlier run with the same name
        copy.delete(held)
        held = []
    copy.put(marker, record.id.encode())
    # A learner that restarts from a checkpoint rewrites the files from there on. Older ones are final.
    by_role = groupby(held, lambda key: key.rpartition("/")[0])
    final = {key for _, keys in by_role for key in list(keys)[: -record.config.checkpoint.keep]}

    def fetch(key: str) -> bool:
        data = _read(objects.store, sources[key])
        if data is None or data == _read(copy, key):
            return False
        copy.put(key, data)
        return True

    with ThreadPoolExecutor(8) as pool:
        return len(sources), sum(pool.map(fetch, [key for key in sources if key not in final]))


def _read(store: Store, key: str) -> bytes | None:
    with contextlib.suppress(Missing):
        return store.get(key)
    return None


def open_runs(
    names: list[str] | None, redis: str | None, store: str | None, most_configs: int | None = None
) -> list[tuple[RunStore, Record]]:
    """Opens each named run once, or the default run if none is named. A sweep stands for its trials."""
    locations = [RunLocation.of(name, redis, store) for name in names or ()] or [
        RunLocation.of(None, redis, store)
    ]
    held = locations[0].store
    runs = [run for location in locations for run in _runs_named(held, location.run, most_configs)]
    return [open_run(held, name) for name in dict.fromkeys(runs)]


def _runs_named(store: Store, name: str | None, most_configs: int | None) -> Sequence[str | None]:
    """Returns the name itself or, for a sweep, the runs of its best configs."""
    if not (name and (sweep := StoredSweep.open(store, name))):
        return [name]
    if len(ranking := sweep.ranking()) > (most_configs or len(ranking)):
        say(f"These are the best {most_configs} of the {len(ranking):,} configs of {name!r}.")
    runs = (sweep.run(trial) for config in ranking[:most_configs] for trial in sweep.trials_of(config))
    return [run for run in runs if latest_revision(RunStore(store, run))] or [sweep.run(0)]
