"""Decides from the probe's measurements where a run's copies live, and how many each collector has."""

from collections.abc import Collection, Mapping
from typing import Any

from mqrl.config.settings import Config
from mqrl.errors import BadInput

CHOSEN = ("vector", "envs", "segment_steps")  # the settings of `[collector]` that this may change

WAIT_FROM_S = 1e-3  # a step that waits for less, or computes for less than the next, loses by its own process
WORK_FROM_S = 3e-3
# A collector gets more copies than its algorithm asks for: up to so many, to make so many steps a second.
FOR_A_REPLAY, FOR_OTHERS = (16, 200), (32, 1000)


def why_processes(found: Mapping[str, Any]) -> str | None:
    """Returns why each copy needs a process of its own, given the probe's answer, or None."""
    if found["vectorized"] or found["spaces"].get("game") or not found["usual_step_s"]:
        return None
    wall_s, load = found["usual_step_s"][0], found["load"]
    if load <= 0.5 and wall_s * (1 - load) >= WAIT_FROM_S:
        return found["apart"] or "its steps wait"
    return found["apart"] or ("its steps are slow" if wall_s >= WORK_FROM_S else None)


def arranged(config: Config, probed: Mapping[str, Any], given: Collection[str]) -> Config:
    """Returns the config with mqrl's choice for each of `CHOSEN` that the user has not `given`."""
    asked = config.collector
    apart = asked.vector == "process" or (asked.vector == "auto" and probed.get("apart"))
    envs = asked.envs
    if probed.get("apart") and apart and "load" in probed and "envs" not in given:
        # A collector gets as many copies as one core carries, so that the autoscaler can follow the cores.
        most, steps_per_s = FOR_A_REPLAY if config.replay else FOR_OTHERS
        wanted = max(envs, min(probed["step_s"] * steps_per_s, most))
        fitting = min(wanted, 1 / max(probed["load"], 1e-3), probed["fit_in_memory"])
        envs = 1 << max(int(fitting), 1).bit_length() - 1
    if room := config.copies_for_collectors:
        if envs > room and ("envs" in given or probed.get("fixes_envs")):
            raise BadInput(
                f"autoscale.max_copies leaves {room} copies to collect, and one collector has {envs}. "
                "Raise it, or lower collector.envs."
            )
        envs = envs if "envs" in given or probed.get("fixes_envs") else room // -(-room // envs)
    chosen = with_collector(config, vector="process" if apart else asked.vector, envs=envs)
    if chosen.batch_size == config.batch_size or config.shares or "segment_steps" in given:
        return chosen
    # The batch follows from the segment here, and must not change with the number of copies.
    return with_collector(chosen, segment_steps=min(max(config.segment_size // envs, 4), 65536))


def with_collector(config: Config, **settings: Any) -> Config:
    return config.model_copy(update={"collector": config.collector.model_copy(update=settings)})
