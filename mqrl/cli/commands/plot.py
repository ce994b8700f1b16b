"""The commands that bring a run's charts to the user."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import groupby
from shlex import quote
from typing import Annotated

from typer import Argument, Option

from mqrl.cli import options as o
from mqrl.cli.curves import EVALUATION, MAX_POLICIES, RATING, TRAINING, draw, read_curves
from mqrl.cli.files import replacing, user_path
from mqrl.cli.terminal import answer, say
from mqrl.errors import BadInput
from mqrl.fleet.place import Place
from mqrl.run.record import Record, open_run
from mqrl.run.stored.events import event_keys
from mqrl.store import Missing, Store, open_store
from mqrl.store.layout import RunStore

Runs = Annotated[
    list[str] | None,
    Option(
        "--run", metavar="NAME", rich_help_panel="Where the run is", help="Once for each run. Or MQRL_RUN."
    ),
]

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
    """Draw the learning curves of one run or several."""
    if (x := x.strip().lower()) not in ("steps", "seconds"):
        raise BadInput(f"--x is steps or seconds, not {x[:40]!r}.")
    runs = _open_runs(run, redis, store)
    tags = [tag.strip()] if tag else _usual_tags([record for _, record in runs])
    with replacing(file, (".png", ".svg", ".pdf")) as draft:
        curves = read_curves([objects for objects, _ in runs], tags, seconds=x == "seconds")
        drawn = [(objects, record) for objects, record in runs if any(c.run == objects.run for c in curves)]
        draw(curves, draft, _title(drawn), seconds=x == "seconds")
    for objects, _ in runs:
        if all(curve.run != objects.run for curve in curves):
            say(f"The run {objects.run!r} has no {tags[0]} yet, and is left out.")
    result = {"file": str(user_path(file)), "x": x, "curves": [asdict(curve) for curve in curves]}
    answer(f"Wrote {file}.", result, as_json=as_json)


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
    runs = _open_runs(run, redis, store)
    copy = open_store(user_path(folder))
    copy.check()
    counts = [_mirror(objects, record, copy) for objects, record in runs]
    files, fetched = map(sum, zip(*counts, strict=True))
    text = (
        f"{folder} has {files:,} event files; {fetched:,} are new or changed. "
        f"See them with: tensorboard --logdir {quote(folder)}"
    )
    answer(text, {"folder": copy.url, "files": files, "fetched": fetched}, as_json=as_json)


def _open_runs(
    names: list[str] | None, redis: str | None, store: str | None
) -> list[tuple[RunStore, Record]]:
    places = [Place.of(name, redis, store) for name in names or [None]]  # type: ignore[list-item]
    return [open_run(places[0].store, name) for name in dict.fromkeys(place.run for place in places)]


def _usual_tags(records: list[Record]) -> list[str]:
    """In self-play a return stays near a draw, however much is learned."""
    if all(record.config.selfplay.enabled for record in records):
        return [RATING]
    if len(records) == 1 and 1 < len(records[0].roster) <= MAX_POLICIES:
        return [f"policies/{name}/return" for name in records[0].roster]
    return [TRAINING, EVALUATION]


def _title(runs: list[tuple[RunStore, Record]]) -> str:
    def short(path: str) -> str:
        return path.rpartition("/")[2] if ".py:" in path else path

    targets = ", ".join(dict.fromkeys(short(record.config.env.target) for _, record in runs))
    objects, record = runs[0]
    return targets if len(runs) > 1 else f"{objects.run}: {short(record.config.algo.name)} on {targets}"


def _mirror(objects: RunStore, record: Record, copy: Store) -> tuple[int, int]:
    """Copies to `RUN/ROLE/`. Returns how many files there are, and how many were new or had changed."""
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
