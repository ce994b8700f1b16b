"""A run's status, with what holds it back and what would help.

It comes from Redis while Redis knows the run, and otherwise from the newest checkpoint.
"""

import contextlib
import functools
import json
import math
import time
from collections import Counter
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from mqrl.broker.connection import Broker
from mqrl.broker.steering import read_scale
from mqrl.broker.view import View, quarantined, read_view
from mqrl.errors import Unavailable
from mqrl.run.pacing import recently
from mqrl.run.stored.best import best_score
from mqrl.run.stored.champions import read_league
from mqrl.run.stored.checkpoints import newest_state, stored_refusals
from mqrl.run.stored.orders import read_orders
from mqrl.store.layout import RunStore

Status = dict[str, Any]

BEST_KEPT_S = 300.0  # for a new `best` whose announcement did not reach Redis

# What caused the last read, and its result.
_best_scores: WeakKeyDictionary[Broker, tuple[object, dict[str, Any]]] = WeakKeyDictionary()

_EMPTY_SUMMARY = {
    "state": "created",
    "revision": 0,
    "version": 0,
    "updates": 0,
    "episodes": 0,
    "return_mean": None,
    "reached": None,
    "learner_seconds": 0.0,
    "train_seconds": 0.0,
    "lag": {"p50": 0, "p95": 0, "max": 0},
    "steps": {"consumed": 0, "dropped": 0, "quarantined": 0, "lost": 0},
    "held": {"steps": 0, "segments": 0, "bytes": 0, "oldest": None},
    "seen": 0,
    "trained_steps": 0,
    "best_mean": None,
    "replay": None,
    "quarantined_entries": 0,
    "receipts": 0,
}

_WORKER_FIELDS = {
    "role": str,
    "host": str,
    "pid": int,
    "slot": int,
    "copies": int,
    "version": int,
    "state": str,
    "problem": str,
}

BUSY_BELOW = 0.15  # the share of its time that a learner spends waiting
HELD_ABOVE = 0.3  # the share of their time that collectors spend waiting

PRODUCERS = ("collector", "gateway")

# By the state that most producers wait in. `limit` is the setting that would let more of them work.
_ADVICE_BY_WAIT = {
    "waiting for credit": "These settings keep about {useful:,} collectors busy. Raise {limit}.",
    "waiting for room in the queue": "The queue is full until the next checkpoint. Raise queue.max_mb, "
    "or see why the store is slow.",
    "waiting for a fresh version": "Collectors wait for new versions. Raise staleness.max_reuse or "
    "staleness.max_age_s.",
    "waiting for the next generation": "Every share of the generation is taken. Raise {limit}, or "
    "lower collector.envs.",
    "waiting for its turn": "In lockstep all wait for the slowest. Turn staleness.lockstep off.",
}


class Recorded(Protocol):
    """What status needs of a run's `Record`, which a `RawRecord` has too."""

    @property
    def id(self) -> str: ...
    @property
    def revision(self) -> int: ...
    @property
    def changes(self) -> int: ...
    @property
    def task(self) -> str: ...
    @property
    def algo_name(self) -> str: ...


def read_status(objects: RunStore, record: Recorded, broker: Broker | None) -> Status:
    return read_status_and_summary(objects, record, broker)[0]


def read_status_and_summary(
    objects: RunStore, record: Recorded, broker: Broker | None
) -> tuple[Status, dict[str, Any]]:
    """Returns the status, and the learner's latest summary, which the status is made from."""
    return status_of(objects, record, broker, read_view(broker) if broker else None)


def status_of(
    objects: RunStore, record: Recorded, broker: Broker | None, view: View | None
) -> tuple[Status, dict[str, Any]]:
    """Returns the status and the summary, given a view of Redis that the caller has already read."""
    live = view if view and "summary" in view.state else None
    if live:
        summary = json.loads(live.state["summary"])
    else:
        summary = state["summary"] if (state := newest_state(objects)) else _EMPTY_SUMMARY
    is_behind = (summary["revision"], summary.get("changes", 0)) < (record.revision, record.changes)
    if is_behind and summary.get("task", "") != record.task:
        summary = {**summary, "return_mean": None, "best_mean": None, "reached": None}
        summary |= {"info": {}, "recent_episodes": 0}
        summary["demos"] = (demos := summary.get("demos")) and {**demos, "return_mean": None}
    held, counts, refused = summary["held"], summary["steps"], summary["quarantined_entries"]
    # After a failover, Redis may know of fewer steps than the learner does.
    produced = max(live.tally.get("produced", 0) if live else 0, summary["seen"])
    workers = [_worker(name, view) for name in sorted(view.workers)] if view else []
    orders = view if view and "orders" in view.state else read_orders(objects)
    state_name = _state(summary, record, view, orders.paused)
    running = state_name == "running"
    useful = int(live.state.get("useful", 1)) if live else 0
    bottleneck, advice = diagnose(summary, workers, useful) if running else (None, None)
    leader = _best_score(objects, record, broker, live, summary)
    status = {
        "run": objects.run,
        "state": state_name,
        "algo": record.algo_name,
        "device": summary.get("device"),
        "version": live.version.number if live and live.version else summary["version"],
        **{key: summary[key] for key in ("updates", "episodes", "return_mean")},
        "info": summary.get("info", {}),
        "recent_episodes": summary.get("recent_episodes", 0),
        "curriculum": summary.get("curriculum"),
        "steps_per_s": round(summary.get("steps_per_s", 0.0), 1) if running else 0.0,
        "copies": sum(worker["copies"] or 0 for worker in workers),
        "busy_copies": round(sum(worker["busy"] for worker in workers), 1),
        "bottleneck": bottleneck,
        "advice": advice,
        "queue": {
            "segments": held["segments"] + (live.unread_entries if live else 0),
            "bytes": held["bytes"] + (live.unread_bytes if live else 0),
        },
        "lag": summary["lag"],
        "steps": {
            "produced": produced,
            **{fate: counts[fate] for fate in ("consumed", "dropped", "quarantined")},
            "queued": produced - summary["seen"] + held["steps"],
            "lost": counts["lost"],
        },
        "stale_segments": live.tally.get("stale", 0) if live else None,
        "quarantine": {"entries": refused, "last": _last_refused(objects, broker, refused)},
        "best_mean": leader.get("mean"),
        "best_info": leader.get("info", {}),
        "best_greedy_mean": leader.get("greedy_mean"),
        "replay": summary["replay"]
        and {
            **summary["replay"],
            "waiting": _waiting_side(summary) if running and useful else None,
        },
        "demos": summary.get("demos"),
        "policies": summary.get("policies"),
        "league": summary.get("league") and _league(objects, summary["league"], running=running),
        "scale": read_scale(broker) if broker else None,
        "blocked": orders.blocked,
        "workers": workers,
    }
    return status, summary


def _best_score(
    objects: RunStore, record: Recorded, broker: Broker | None, live: View | None, summary: dict[str, Any]
) -> dict[str, Any]:
    """Returns the score of the version `best`, which is empty if there is none.

    Those who watch a live run ask several times a second, so then the store is read only when that score may
    have changed.
    """
    if not (broker and live):
        return best_score(objects, record.task)
    trigger = (live.tally.get("best"), summary["state"], record.task, time.monotonic() // BEST_KEPT_S)
    before, score = _best_scores.get(broker, (None, {"mean": summary["best_mean"]}))
    if trigger != before:
        with contextlib.suppress(Unavailable):  # status is most wanted while the store is down
            score = best_score(objects, record.task)
        _best_scores[broker] = (trigger, score)
    return score


def _state(summary: dict[str, Any], record: Recorded, view: View | None, paused: bool) -> str:
    if summary["state"] == "finished" and summary["revision"] >= record.revision:
        return "finished"
    if paused:
        return "paused"
    if view and view.has_learner and summary["state"] == "running":
        return "running"
    if view and view.workers:
        return "waiting"  # for a learner
    return "created" if summary["state"] == "created" else "stopped"


def _league(objects: RunStore, about: dict[str, Any], *, running: bool) -> dict[str, Any]:
    read = functools.partial(read_league, objects, about)
    return recently(objects.store, f"{objects.run}/league", read) if running else read()


def _waiting_side(summary: dict[str, Any]) -> str:
    """Returns which side waits. To keep the ratio of samples to steps, the one that is ahead does."""
    return "collectors" if summary["waiting"] < BUSY_BELOW else "learner"


def _worker(name: str, view: View) -> dict[str, Any]:
    """Returns a worker's row, less values of the wrong type, since any collector can write the registry."""
    about = view.workers[name]
    fields = {
        key: about[key] if type(about.get(key)) is kind else None for key, kind in _WORKER_FIELDS.items()
    }
    figures = {
        key: about[key] if isinstance(about.get(key), float) and 0 <= about[key] < 1e15 else 0.0
        for key in ("rate", "waiting", "busy")
    }
    return {"id": name, **fields, **figures, "dropped": view.drops.get(name, 0)}


def _last_refused(objects: RunStore, broker: Broker | None, entries: int) -> dict[str, Any] | None:
    notes = entries and ((broker and quarantined(broker, 1)) or stored_refusals(objects))
    return {key: notes[0][key] for key in ("sender", "reason")} if notes else None


def training_figures(status: Status) -> dict[str, float | None]:
    """Returns the recent training episodes' return and metrics, unless those are of an easier stage."""
    is_early = (curriculum := status["curriculum"]) and curriculum["stage"] < curriculum["stages"]
    return {} if is_early else {**status["info"], "return": status["return_mean"]}


def diagnose(summary: dict[str, Any], workers: list[dict[str, Any]], useful: int) -> tuple[str, str]:
    """Returns the bottleneck of a running run, and a sentence of advice.

    `useful` is the most collectors that the staleness settings keep busy, which in an offline run is 0.
    """
    producers = [w for w in workers if w["role"] in PRODUCERS and w["state"] != "blocked"]
    own = summary.get("advice", {})  # an algorithm names its own settings where it lacks the usual ones
    if summary["replay"] and useful and summary["waiting"] < BUSY_BELOW:
        return "learner", (
            "Collectors wait for the learner, so more would not help. A faster learner would. A lower "
            "algo.samples_per_step trades steps for time: the run goes faster, and learns less from each "
            "step."
        )
    if summary["waiting"] < BUSY_BELOW or not useful:
        usual = "a smaller network" if summary["replay"] else "a smaller network or fewer epochs"
        work = own.get("learner", usual)
        return "learner", f"More collectors would not help. A faster learner would, or {work}."
    if not producers:
        return "collectors", "None is working. Start some with `mqrl collector`."
    # The learner waits for data while collectors wait for credit: more of them would not help.
    if sum(worker["waiting"] for worker in producers) > HELD_ABOVE * len(producers):
        waits = Counter(w["state"] for w in producers if w["state"] in _ADVICE_BY_WAIT)
        limit = "algo.tolerance_steps" if summary["replay"] else "staleness.max_lag or algo.batch_steps"
        limit = own.get("credits", limit)
        advice = _ADVICE_BY_WAIT[max(waits, key=waits.__getitem__, default="waiting for credit")]
        return "staleness", advice.format(useful=useful, limit=limit)
    idle = f"The learner waits {summary['waiting']:.0%} of the time."
    if any(worker["role"] == "gateway" for worker in producers):
        return "collectors", f"{idle} Connect more simulators."
    enough = min(math.ceil(len(producers) / max(1 - summary["waiting"], 0.01)), useful)
    if enough <= len(producers):
        limit = own.get("credits", "staleness.max_lag")
        return "collectors", f"{idle} More would only wait for credit: raise {limit} first."
    return "collectors", f"{idle} Add collectors: it could use about {enough:,}, on cores of their own."
