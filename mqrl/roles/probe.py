"""Tries the environment once, before a run is recorded. In a process of its own, it can crash or hang."""

import sys
from contextlib import closing
from typing import Any

from mqrl.acting.plan import Plan
from mqrl.config.settings import Config
from mqrl.envs.make import copies_in_a_collector, make_batch
from mqrl.roles.watchdog import Watchdog
from mqrl.run.patience import Patience
from mqrl.wire.spaces import EnvSpec


def answer(orders: dict[str, Any], patience: Patience) -> dict[str, Any]:
    config = Config.from_stored(orders["config"])
    watchdog = Watchdog(config.collector.step_timeout_s)
    with watchdog.watching(), closing(make_batch(config, config.collector.envs, sample=True)) as envs:
        watchdog.progress()
        envs.reset(0)
        found = {"spaces": envs.spec.to_json(), "envs": copies_in_a_collector(config, envs)}
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    found["imported"] = sorted({file for file in modules if isinstance(file, str)})
    return {**found, "weights": _weights(config, envs.spec) if config.sends == "gradients" else 0}


def _weights(config: Config, spec: EnvSpec) -> int:
    """The length of a gradient, which sets the size of a segment."""
    from mqrl.nets.choose import make_network

    network = make_network(Plan.of(spec, config.network, config.algo), config.import_dirs)
    return sum(tensor.numel() for tensor in network.parameters() if tensor.requires_grad)
