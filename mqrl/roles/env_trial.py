"""Plays an environment at random for `mqrl check`, in a process that may crash or hang."""

from contextlib import closing
from typing import Any

from mqrl.config.settings import Config
from mqrl.envs.make import copies_in_a_collector, make_batch
from mqrl.envs.table import Tables
from mqrl.roles.checks.one_agent import examine
from mqrl.roles.checks.several_agents import examine_tables
from mqrl.roles.watchdog import Watchdog
from mqrl.run.patience import Patience

COPIES = 2  # enough to find copies that fight over a port or a file


def answer(orders: dict[str, Any], patience: Patience) -> dict[str, Any]:
    config = Config.from_stored(orders["config"])
    watchdog, count = Watchdog(config.collector.step_timeout_s), min(COPIES, config.collector.envs)
    with (
        watchdog.watching(),
        closing(make_batch(config, count, orders["slot"], on_progress=watchdog.progress)) as envs,
    ):
        findings = examine_tables(envs, patience) if isinstance(envs, Tables) else examine(envs, patience)
        return {
            "findings": findings,
            "spaces": envs.spec.to_json(),
            "envs": copies_in_a_collector(config, envs),
        }
