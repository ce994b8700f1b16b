"""Tries a run's controller on the environment's first observation, before the run is recorded.

It has a process to itself, so that the files which the controller imports do not pass for the environment's.
"""

from contextlib import closing
from typing import Any

from mqrl.envs.make import make_batch
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch
from mqrl.run.configure import stored_config
from mqrl.run.demos.controller import Controller
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.watchdog import Watchdog


def answer(request: dict[str, Any], retrier: Retrier) -> dict[str, Any]:
    """Raises if the controller cannot be imported, fails, or gives something that is no action."""
    config = stored_config(request["config"])
    with (
        Watchdog(config.collector.step_timeout_s).watching(),
        closing(make_batch(config, config.collector.envs, sample=True)) as envs,
    ):
        assert not isinstance(envs, MultiAgentBatch)
        obs, mask = envs.reset(0)
        act = Controller(Record.first(config, envs.spec)).start_episode()
        act(AgentObs([rows[0, ...] for rows in obs], None if mask is None else mask[0]), 0)
    return {}
