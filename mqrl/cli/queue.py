"""`mqrl queue` and its subcommands."""

import re
import time
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

from mqrl.api.steering import RunSnapshot, snapshot_for_steering
from mqrl.api.terminal import duration, number
from mqrl.broker.queue import START, last_entry, position
from mqrl.broker.versions import cached_acting
from mqrl.cli import options as o
from mqrl.cli.output import confirm, counted, labelled, one_line, print_result, size, table
from mqrl.cli.status import snapshot_for_reading
from mqrl.cli.steer import await_receipt, dropped_text, report_order
from mqrl.errors import BadInput
from mqrl.fleet.location import RunLocation
from mqrl.run.pacing import queue_bytes
from mqrl.run.record import record_of
from mqrl.run.reports import audit as checks
from mqrl.run.reports.audit import describe_entry, find_entry, refusals
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.orders import give_order

MAX_PROBLEMS_SHOWN = 10

queue = Typer()


@queue.callback(invoke_without_command=True)
@o.grouped
def show(context: Context, where: o.Where, as_json: o.Json = False) -> None:
    """Show the queue's depth, bytes and age; or peek into it, purge it or audit it."""
    if o.has_subcommand(context):
        return
    run = snapshot_for_reading(RunLocation.of(*where))
    status, view = run.status, run.view
    oldest = run.summary["held"]["oldest"] or (view.oldest_unread if view else None)
    result = {
        "run": run.name,
        **status["queue"],
        "steps": status["steps"]["queued"],
        "oldest": oldest,
        "age_s": _age_s(run, oldest) if oldest else None,
        "log_bytes": view.tally.get("bytes", 0) - view.tally.get("trimmed", 0) if view else 0,
        "max_bytes": queue_bytes(run.objects.store, record_of(run.raw_record)),
        "dead": status["quarantine"]["entries"],
    }
    rows = {
        "depth": f"{counted(result['segments'], 'segment')}, of {counted(result['steps'], 'step')}",
        "bytes": size(result["bytes"]),
        "age": oldest and f"{_age_text(result['age_s'])}, of the oldest, {oldest}",
        "log": view and f"{size(result['log_bytes'])} of {size(result['max_bytes'])}, until the next trim",
        "dead": result["dead"] and f"{result['dead']:,}, which `mqrl queue dead` lists",
    }
    print_result("\n".join(labelled(rows)), result, as_json=as_json)


@queue.command()
@o.grouped
def peek(
    entry_id: Annotated[
        str | None,
        Argument(metavar="[ID]", help="An entry's id. By default, the newest.", show_default=False),
    ] = None,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Decode a segment and describe its arrays. It stays in the queue."""
    wanted = entry_id and entry_id.strip()
    if wanted is not None and not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}", wanted):
        raise BadInput(f"An entry's id looks like 1767225600000-0, not {wanted[:40]!r}.")
    run = snapshot_for_reading(RunLocation.of(*where))
    if not (entry := find_entry(run.objects, run.broker, wanted)):
        if wanted:
            raise BadInput(f"The queue has no entry {wanted}. One that was consumed is soon trimmed.")
        return print_result(f"The queue of {run.name!r} is empty.", None, as_json=as_json)
    about = describe_entry(run.objects, record_of(run.raw_record), entry)
    rows = {
        "entry": f"{entry.id}, {_age_text(_age_s(run, entry.id))} old, {size(entry.size)}",
        "object": entry.ref,
        "sender": f"{entry.sender}, its segment {entry.seq:,}, of {counted(entry.steps, 'step')}",
        "version": about["arrays"] and f"{about['version']}, after {counted(entry.update, 'update')}",
        "problem": about["problem"],
    }
    columns = ("array", "dtype", "shape", ">min", ">mean", ">max", "first values")
    arrays = [_array_row(name, array) for name, array in about["arrays"].items()]
    lines = [*labelled(rows), *(["", *table(columns, arrays)] if arrays else [])]
    return print_result("\n".join(lines), about, as_json=as_json)


@queue.command()
@o.grouped
def dead(where: o.Where, as_json: o.Json = False) -> None:
    """List the last 100 quarantined entries, newest first, each with the reason."""
    run = snapshot_for_reading(RunLocation.of(*where))
    notes = refusals(run.objects, run.broker)
    rows = [
        [note["id"], _age_text(_age_s(run, note["id"])), *(note[k] for k in ("sender", "steps", "reason"))]
        for note in notes
    ]
    lines = (
        table(("entry", ">age", "sender", ">steps", "reason"), rows) if rows else ["Nothing is quarantined."]
    )
    if (more := run.status["quarantine"]["entries"] - len(notes)) > 0:
        lines.append(f"and {more:,} earlier, of which only the count is kept")
    print_result("\n".join(lines), notes, as_json=as_json)


@queue.command()
@o.grouped
def purge(yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Drop all that is queued. The ledger counts it as dropped."""
    run = snapshot_for_steering(RunLocation.of(*where))
    segments, steps = run.status["queue"]["segments"], run.status["steps"]["queued"]
    if not (segments or run.status["state"] == "running"):
        text = f"The queue of {run.name!r} is empty.{run.redis_hint}"
        return report_order(run, "purge", {"segments": 0, "steps": 0}, text, as_json)
    amount = f"{counted(segments, 'segment')} of {counted(steps, 'step')}"
    notice = f"This drops all that is queued for {run.name!r}: at present, {amount}."
    if run.may_be_live:
        notice = (
            f"This drops only what the last checkpoint of {run.name!r} holds: {amount}. "
            "To drop what waits in a Redis of yours too, name that with --redis."
        )
    confirm(notice, yes=yes)
    # In this order, since a trim moves entries from the log into a checkpoint.
    last, state = run.broker and last_entry(run.broker), newest_state(run.objects)
    ends = [last.id if last else START, state["intake"]["ledger"]["cursor"] if state else START]
    receipt = await_receipt(run, give_order(run.objects, run.broker, "purge", until=max(ends, key=position)))
    text = (
        "The purge is ordered." if receipt is None else dropped_text(receipt) or "Nothing was left to drop."
    )
    return report_order(run, "purge", receipt, text.strip(), as_json)


@queue.command()
@o.grouped
def audit(
    actions: Annotated[
        bool, Option("--actions", help="Also check that actions fit their version, where that is still kept.")
    ] = False,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Check the ledger, sequence numbers, each segment, and that episodes continue. A fault exits 1."""
    findings = findings_of(snapshot_for_reading(RunLocation.of(*where)), actions=actions)
    lines = []
    for name, finding in findings.items():
        lines.append(f"{name:<9} {finding.result:<8} {finding.note}")
        lines += [f"  {one_line(problem)}" for problem in finding.problems[:MAX_PROBLEMS_SHOWN]]
        if (more := len(finding.problems) - MAX_PROBLEMS_SHOWN) > 0:
            lines.append(f"  and {more:,} more, which --json lists")
    ok = not any(finding.problems for finding in findings.values())
    result = {name: {"result": finding.result, **asdict(finding)} for name, finding in findings.items()}
    print_result("\n".join(lines), {"ok": ok, "checks": result}, as_json=as_json)
    raise Exit(0 if ok else 1)


def findings_of(run: RunSnapshot, *, actions: bool) -> dict[str, checks.Finding]:
    """Runs the checks of `mqrl queue audit`, and returns their findings by name."""
    from mqrl.checks.actions import ActionAudit

    record = record_of(run.raw_record)
    # A Redis that no learner has used knows nothing of the run, which is no fault.
    broker = run.broker if run.view and "summary" in run.view.state else None
    cached = cached_acting(broker) if broker and actions else {}
    evidence, segments = checks.gather(run.objects, broker), checks.Finding()
    readers: dict[str, checks.Continuity | ActionAudit] = {"episodes": checks.Continuity(record)}
    if actions:
        readers["actions"] = ActionAudit(run.objects, record, cached)
    for entry, segment in checks.valid_segments(run.objects, record, evidence.entries, segments):
        for reader in readers.values():
            reader.add(entry, segment)
    return {
        "ledger": checks.check_ledger(evidence, run.status["steps"]),
        "sequence": checks.check_sequences(evidence),
        "segments": segments,
        **{name: reader.finding for name, reader in readers.items()},
    }


def _array_row(name: str, array: dict[str, Any]) -> list[object]:
    first = " ".join("nan" if value is None else number(value) for value in array["first"])
    return [
        name,
        array["dtype"],
        array["shape"],
        *(None if array[key] is None else number(array[key]) for key in ("min", "mean", "max")),
        f"{first} ({array['not_finite']:,} not finite)" if array["not_finite"] else first,
    ]


def _age_s(run: RunSnapshot, entry_id: str) -> float:
    """Returns an entry's age from the time in its id, by Redis's clock if there is one."""
    now_ms = run.view.now_ms if run.view else 1000 * time.time()
    return round(max(now_ms - position(entry_id)[0], 0) / 1000, 3)


def _age_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else duration(seconds)
