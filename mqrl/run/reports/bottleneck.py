"""What holds a running run back, and what would help."""

import math
from collections import Counter
from typing import Any

BUSY_BELOW = 0.15  # the share of its time that a learner spends waiting
HELD_ABOVE = 0.3  # the share of their time that collectors spend waiting

PRODUCERS = ("collector", "gateway")

_HOLDS = {
    "waiting for room in the queue": "The queue is full until the next checkpoint. Raise queue.max_mb, "
    "or see why the store is slow.",
    "waiting for a fresh version": "Collectors wait for new versions. Raise staleness.max_reuse or "
    "staleness.max_age_s.",
    "waiting for the next generation": "Every share of the generation is taken. Raise algo.directions, or "
    "lower collector.envs.",
    "waiting for its turn": "In lockstep all wait for the slowest. Turn staleness.lockstep off.",
}
# Where the usual settings are lacking: what eases the learner, and what keeps more collectors busy.
_LIGHTER = {"a3c": "a higher algo.gradients", "ars": "a lower algo.top_share"}
_ROOMIER = {"a3c": "staleness.max_lag or algo.gradients", "ars": "algo.directions"}


def diagnose(summary: dict[str, Any], workers: list[dict[str, Any]], useful: int) -> tuple[str, str]:
    """`useful` is the most collectors that the staleness settings keep busy; offline, none."""
    producers = [w for w in workers if w["role"] in PRODUCERS and w["state"] != "blocked"]
    algo = summary.get("algo", "")
    if summary["waiting"] < BUSY_BELOW or not useful:
        work = _LIGHTER.get(algo, "a smaller network or fewer epochs")
        work = "a lower algo.samples_per_step" if summary["replay"] else work
        return "learner", f"More collectors would not help. A faster learner would, or {work}."
    if not producers:
        return "collectors", "None is working. Start some with `mqrl collector`."
    # The learner waits for data while collectors wait for credit: more of them would not help.
    if sum(worker["waiting"] for worker in producers) > HELD_ABOVE * len(producers):
        waits = Counter(w["state"] for w in producers if w["state"] in (*_HOLDS, "waiting for credit"))
        limit = "algo.tolerance_steps" if summary["replay"] else "staleness.max_lag or algo.batch_steps"
        limit = _ROOMIER.get(algo, limit)
        credit = f"These settings keep about {useful:,} collectors busy. Raise {limit}."
        return "staleness", _HOLDS.get(max(waits, key=waits.__getitem__, default=""), credit)
    idle = f"The learner waits {summary['waiting']:.0%} of the time."
    if any(worker["role"] == "gateway" for worker in producers):
        return "collectors", f"{idle} Connect more simulators."
    enough = min(math.ceil(len(producers) / max(1 - summary["waiting"], 0.01)), useful)
    if enough <= len(producers):
        limit = _ROOMIER.get(algo, "staleness.max_lag")
        return "collectors", f"{idle} More would only wait for credit: raise {limit} first."
    return "collectors", f"{idle} Add collectors: it could use about {enough:,}, on cores of their own."
