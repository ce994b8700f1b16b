"""Makes an environment once with each of several sets of arguments, to see its spaces under them."""

import math
from contextlib import closing
from typing import Any

from mqrl.envs.make import copies_in_a_collector, make_batch
from mqrl.errors import BadInput
from mqrl.run.configure import stored_config
from mqrl.run.retry import Retrier
from mqrl.run.watchdog import Watchdog


def answer(request: dict[str, Any], retrier: Retrier) -> list[Any]:
    """Returns the spaces of each variant. If one is refused, the list ends with the reason."""
    config, found = stored_config(request["config"]), list[Any]()
    watchdog = Watchdog(math.inf if request.get("debug") else config.collector.step_timeout_s)
    with watchdog.watching():
        for kwargs in request["variants"]:
            own = config.model_copy(update={"env": config.env.model_copy(update={"kwargs": kwargs})})
            try:
                with closing(make_batch(own, config.collector.envs, request["slot"], sample=True)) as envs:
                    envs.reset(0)
                    if (count := copies_in_a_collector(config, envs)) != config.collector.envs:
                        raise BadInput(f"It makes {count} copies, and the run has {config.collector.envs}.")
                    found.append(envs.spec.to_json())
            except BadInput as error:
                return [*found, str(error)]
            watchdog.progress()
    return found
