"""A run's status as Prometheus metrics.

No label takes its value from what a worker says, so the number of series is the same for any fleet. The
ledger's counts are gauges, because they go back when a learner does.
"""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from mqrl.run.reports.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

ROLES = ("learner", "collector", "evaluator", "autoscaler", "gateway")
STATES = ("running", "paused", "waiting", "finished")
BOTTLENECKS = ("collectors", "learner", "staleness")

# Each metric's label beside `run`, if it has one, and its help.
OF_A_SUPERVISOR = {
    "mqrl_processes": ("role", "This supervisor's living processes."),
    "mqrl_restarts_total": ("role", "Processes that this supervisor restarted after a failure."),
    "mqrl_redis_up": (None, "1 if this supervisor reaches Redis."),
    "mqrl_leading": (None, "1 if this supervisor's learner holds the lease."),
}
OF_A_RUN = {
    "mqrl_state": ("state", "1 for the run's state."),
    "mqrl_bottleneck": ("bottleneck", "1 for what holds the run back."),
    "mqrl_version": (None, "The newest version's number."),
    "mqrl_updates": (None, "The updates in the current weights."),
    "mqrl_episodes": (None, "Training episodes so far."),
    "mqrl_return_mean": (None, "The mean return of the last 100 training episodes."),
    "mqrl_best_return": (None, "The evaluator's mean return for the version `best`."),
    "mqrl_steps_per_second": (None, "Env steps that the learner consumes."),
    "mqrl_produced_steps": (None, "Env steps that Redis has accepted."),
    "mqrl_steps": ("fate", "The same steps, by fate."),
    "mqrl_queue_segments": (None, "Segments that wait to be consumed."),
    "mqrl_queue_bytes": (None, "Their size."),
    "mqrl_lag_updates": ("stat", "The lag of recent segments; max is the whole run's."),
    "mqrl_learner_waiting_ratio": (None, "The share of its time that the learner waits for data."),
    "mqrl_collector_waiting_ratio": (None, "The share of their time that collectors wait for credit."),
    "mqrl_collector_steps_per_second": ("stat", "The rates of single collectors, waits aside."),
    "mqrl_copies": (None, "Living copies of the environment, in all collectors."),
    "mqrl_busy_copies": (None, "Those that are in a step or a reset."),
    "mqrl_workers": ("role", "Living workers, on all hosts."),
    "mqrl_failing_workers": ("role", "Those that cannot use Redis or the store."),
    "mqrl_wanted_collectors": (None, "The count that the autoscaler or `mqrl scale` asks for."),
    "mqrl_replay_steps": (None, "Steps in the replay, relabelled ones included."),
    "mqrl_gradient_steps": (None, "A replay learner's gradient steps."),
}

Values = dict[str, float | Mapping[str, float] | None]  # None where there is nothing to tell


def supervisor_values(
    living: Mapping[str, list[str]], restarts: Mapping[str, int], *, redis_up: bool, leading: bool
) -> Values:
    """Returns the values of the metrics that every supervisor serves about itself."""
    roles = [role for role in ROLES if role in living or role in restarts]
    return {
        "mqrl_processes": {role: len(living.get(role, ())) for role in roles},
        "mqrl_restarts_total": {role: restarts.get(role, 0) for role in roles},
        "mqrl_redis_up": redis_up,
        "mqrl_leading": leading,
    }


def run_values(status: Status, summary: Mapping[str, Any]) -> Values:
    """Returns the values of the run's metrics.

    Only the leading learner's supervisor may serve them, so that a sum counts them once.
    """
    workers, replay = status["workers"], status["replay"] or {}
    collectors = [worker for worker in workers if worker["role"] == "collector"]
    rates = sorted(worker["rate"] for worker in collectors if worker.get("rate"))
    waits = [min(max(worker["waiting"], 0.0), 1.0) for worker in collectors]
    return {
        "mqrl_state": {state: status["state"] == state for state in STATES},
        "mqrl_bottleneck": {name: status["bottleneck"] == name for name in BOTTLENECKS},
        "mqrl_version": status["version"],
        "mqrl_updates": status["updates"],
        "mqrl_episodes": status["episodes"],
        "mqrl_return_mean": status["return_mean"],
        "mqrl_steps_per_second": status["steps_per_s"],
        "mqrl_produced_steps": status["steps"]["produced"],
        "mqrl_steps": {fate: steps for fate, steps in status["steps"].items() if fate != "produced"},
        "mqrl_queue_segments": status["queue"]["segments"],
        "mqrl_queue_bytes": status["queue"]["bytes"],
        "mqrl_lag_updates": status["lag"],
        "mqrl_learner_waiting_ratio": summary.get("waiting"),
        "mqrl_collector_waiting_ratio": statistics.fmean(waits) if waits else None,
        "mqrl_collector_steps_per_second": (
            {"min": rates[0], "p50": rates[len(rates) // 2], "max": rates[-1]} if rates else None
        ),
        "mqrl_copies": status["copies"],
        "mqrl_busy_copies": status["busy_copies"],
        "mqrl_workers": _by_role(workers),
        "mqrl_failing_workers": _by_role(worker for worker in workers if worker["problem"]),
        "mqrl_wanted_collectors": (status.get("scale") or {}).get("collectors"),
        "mqrl_replay_steps": replay.get("replay_steps"),
        "mqrl_gradient_steps": replay.get("gradient_steps"),
    }


def exposition(run: str, values: Values) -> bytes:
    """Returns the values in Prometheus's text format."""
    return generate_latest(_Scrape(run, values))


def _by_role(workers: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    counts = dict.fromkeys((*ROLES, "other"), 0.0)
    for worker in workers:
        counts[worker["role"] if worker["role"] in ROLES else "other"] += 1
    return counts


@dataclass(eq=False)
class _Scrape:
    """Hands one set of values to prometheus_client, as a custom collector."""

    run: str
    values: Values

    def collect(self) -> Iterator[Metric]:
        for name, value in self.values.items():
            if value is None:
                continue
            label, text = OF_A_RUN.get(name) or OF_A_SUPERVISOR[name]
            family = Metric(
                name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge"
            )
            for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                family.add_sample(name, {"run": self.run} | ({label: key} if label else {}), float(number))
            yield family
