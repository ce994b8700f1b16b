"""`mqrl plot`: learning curves as a picture."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from mqrl.cli import options as o
from mqrl.cli.curves import EVALUATION, MAX_POLICIES, RATING, TRAINING, draw, read_curves
from mqrl.cli.files import replacing, user_path
from mqrl.cli.several_runs import Runs, open_runs
from mqrl.cli.terminal import answer, say
from mqrl.errors import BadInput
from mqrl.run.record import Record
from mqrl.store.layout import RunStore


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
    runs = open_runs(run, redis, store)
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


def _usual_tags(records: list[Record]) -> list[str]:
    """In self-play a return stays near a draw, however much is learned."""
    if all(record.config.selfplay.enabled for record in records):
        return [RATING]
    if len(records) == 1 and 1 < len(records[0].mapping) <= MAX_POLICIES:
        return [f"policies/{name}/return" for name in records[0].mapping]
    return [TRAINING, EVALUATION]


def _title(runs: list[tuple[RunStore, Record]]) -> str:
    def short(path: str) -> str:
        return path.rpartition("/")[2] if ".py:" in path else path

    targets = ", ".join(dict.fromkeys(short(record.config.env.target) for _, record in runs))
    objects, record = runs[0]
    return targets if len(runs) > 1 else f"{objects.run}: {short(record.config.algo.name)} on {targets}"
