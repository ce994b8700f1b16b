"""`mqrl versions` and its subcommands."""

import contextlib
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from mqrl.api.steering import snapshot_for_steering
from mqrl.api.terminal import number
from mqrl.broker.versions import announce_best
from mqrl.cli import options as o
from mqrl.cli.output import confirm, counted, print_result, table
from mqrl.cli.status import snapshot_for_reading
from mqrl.cli.steer import await_receipt, dropped_text, report_order
from mqrl.errors import BadInput, Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.run.record import record_of
from mqrl.run.reports.changes import described
from mqrl.run.reports.lineage import lineage
from mqrl.run.stored import champions
from mqrl.run.stored import versions as stored
from mqrl.run.stored.best import best, make_best
from mqrl.run.stored.orders import give_order, pending_orders
from mqrl.run.stored.retention import find_garbage
from mqrl.run.stored.versions import find_version

MAX_BRANCHES_SHOWN = 10

V = Annotated[str, Argument(metavar="V", help="A number, latest, best or champion.", show_default=False)]

_BRANCHES = {"start": "began the run", "resume": "resumed from {}", "rollback": "rolled back to {}"}
_KINDS = {
    "versions": "version",
    "checkpoints": "checkpoint",
    "epochs": "epoch record",
    "leftovers": "half-written version",
    "replay": "replay increment",
    "archive": "archive increment",
    "segments": "segment",
    "policies": "policy file",
}

versions = Typer()


@versions.callback(invoke_without_command=True)
@o.grouped
def show(
    context: Context,
    everything: Annotated[bool, Option("--all", help="Also those of which only a score is left.")] = False,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """List the versions with their lineage and scores; or pin, roll back, promote or remove them."""
    if o.has_subcommand(context):
        return
    run = snapshot_for_reading(RunLocation.of(*where))
    result = lineage(run.objects, run.view.version if run.view else None, everything=everything)
    rows = [
        [
            row["version"],
            row["parent"],
            None if row["steps"] is None else f"{row['steps']:,}",
            None if row["score"] is None else "sampled " * row["sample"] + number(row["score"]),
            ", ".join(row["marks"]) if row["kept"] else "removed",
        ]
        for row in result["versions"]
    ]
    lines = table((">version", ">parent", ">steps", ">score", ""), rows)
    if branches := result["branches"][-MAX_BRANCHES_SHOWN:]:
        lines += ["", *map(_branch_text, branches)]
    if changes := result["changes"][-MAX_BRANCHES_SHOWN:]:
        lines += ["", *(f"At {counted(own['steps'], 'step')}: {described(own)}." for own in changes)]
    print_result(
        "\n".join(lines) if rows else f"The run {run.name!r} has no version yet.", result, as_json=as_json
    )


@versions.command()
@o.grouped
def pin(version: V, where: o.Where, as_json: o.Json = False) -> None:
    """Keep a version until it is unpinned, with its optimiser's state if a checkpoint still has that."""
    run = snapshot_for_steering(RunLocation.of(*where))
    copy = stored.copy_version(run.objects, run.broker, version)
    stored.pin(run.objects, copy)
    text = f"Version {copy.number} is pinned{', with its checkpoint' if copy.trainer else ''}."
    report_order(run, "pin", {}, text, as_json, version=copy.number)


@versions.command()
@o.grouped
def unpin(version: V, yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Hand a pinned version back to retention. One that only the pin kept is gone at once."""
    run = snapshot_for_steering(RunLocation.of(*where))
    wanted = find_version(run.objects, version.strip().lower()).number
    if wanted not in (pinned := sorted(bundle.number for bundle in run.objects.bundles("pins"))):
        others = f"These are: {', '.join(map(str, pinned))}." if pinned else "None is."
        raise BadInput(f"Version {wanted} is not pinned. {others}")
    if any(order.details.get("version") == wanted for order in pending_orders(run.objects)):
        raise BadInput(f"A rollback to version {wanted} waits for a learner, and needs the pin until then.")
    if not stored.outlives_its_pin(run.objects, wanted):
        confirm(f"Only its pin keeps version {wanted}, so this deletes it.", yes=yes)
    stored.unpin(run.objects, wanted)
    report_order(run, "unpin", {}, f"Version {wanted} is no longer pinned.", as_json, version=wanted)


@versions.command()
@o.grouped
def rollback(version: V, yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Go on learning from an earlier version, which is published under a new number."""
    run = snapshot_for_steering(RunLocation.of(*where))
    copy = stored.copy_version(run.objects, run.broker, version)
    what = "its checkpoint" if copy.trainer else "its weights alone, since no checkpoint of it is kept"
    data = "The replay stays" if record_of(run.raw_record).config.replay else "Queued segments are dropped"
    confirm(
        f"This takes the run {run.name!r} from version {run.status['version']} back to version "
        f"{copy.number}: to {what}. {data}, and counts of steps go on.",
        yes=yes,
    )
    stored.pin(run.objects, copy)
    receipt = await_receipt(run, give_order(run.objects, run.broker, "rollback", version=copy.number))
    text = f"Version {copy.number} is pinned, and "
    text += "the rollback is ordered." if receipt is None else f"goes on as version {receipt['published']}."
    report_order(run, "rollback", receipt, text + dropped_text(receipt), as_json, version=copy.number)


@versions.command()
@o.grouped
def promote(version: V, yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Make a version `best`, until a later one scores as much as any has so far. In self-play, champion."""
    run = snapshot_for_steering(RunLocation.of(*where))
    copy, leader = stored.copy_version(run.objects, run.broker, version), best(run.objects)
    if run.raw_record.config["selfplay"]["enabled"]:
        confirm(f"This makes version {copy.number} the champion, without playing the gate.", yes=yes)
        champions.promote(run.objects, copy.number, copy.parts)
        report_order(
            run, "promote", {}, f"Version {copy.number} is the champion.", as_json, version=copy.number
        )
        return
    if leader and leader[0].number != copy.number:
        confirm(
            f"This makes version {copy.number} the best in place of version {leader[0].number}, "
            "which then lasts only as long as retention or a pin keeps it.",
            yes=yes,
        )
    make_best(run.objects, copy.bundle, copy.parts)
    if run.broker:
        with contextlib.suppress(Unavailable):  # those who watch the run look at the store now and then too
            announce_best(run.broker, -copy.number)  # negative, to differ from the evaluator's announcement
    report_order(run, "promote", {}, f"Version {copy.number} is the best.", as_json, version=copy.number)


@versions.command()
@o.grouped
def gc(
    keep: Annotated[
        int | None,
        Option("--keep", metavar="N", min=1, help="Keep the newest N versions. By default, publish.keep."),
    ] = None,
    yes: o.Yes = False,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Remove old versions, and what killed processes left. Pins, champions and `best` are spared."""
    run = snapshot_for_steering(RunLocation.of(*where))
    published = run.view.version.number if run.view and run.view.version else None
    garbage = find_garbage(run.objects, record_of(run.raw_record).config, keep, published)
    text = "There is nothing to remove."
    if listed := ", ".join(counted(count, _KINDS.get(kind, kind)) for kind, count in garbage.counts.items()):
        confirm(f"This removes from the run {run.name!r}: {listed}.", yes=yes)
        garbage.remove(run.objects)
        text = f"Removed {listed}."
    report_order(run, "gc", {}, text, as_json, removed=garbage.counts)


def _branch_text(branch: dict[str, Any]) -> str:
    how = _BRANCHES[branch["how"]].format(branch["parent"])
    return f"Version {branch['first']} {how}, at {counted(branch['steps'], 'step')}."
