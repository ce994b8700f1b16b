"""Makes a new run's choices once the probe has answered: its algorithm, and its fitted defaults."""

import contextlib
import json
import logging
import re
from dataclasses import replace
from typing import Any

from mqrl.algorithms import DEFAULT, algorithm_of, auto
from mqrl.algorithms.interface import Algorithm, Facts, Fitted, StepCost
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.fleet import hindsight
from mqrl.fleet.revising import Revised, new_run
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import with_choices
from mqrl.gateway.protocol import external_spec
from mqrl.run.configure import NAME, has_preset
from mqrl.run.record import Record
from mqrl.training.host import host_has_gpu, require_room
from mqrl.wire.spaces import EnvSpec

log = logging.getLogger(__name__)

Answer = dict[str, Any]  # the probe's


def needs_probe(revised: Revised) -> bool:
    """Whether the probe's answer could change a new run's algorithm or its defaults."""
    config = revised.config
    has_fitted = type(algorithm_of(config)).fitted_defaults is not Algorithm.fitted_defaults
    if has_fitted or config.start.demos or hindsight.is_open(config):
        return True
    return revised.given.is_open and not _reason_from_settings(revised)


def seeks_goals(revised: Revised) -> bool:
    """Whether a new run could have hindsight. No other is to wait for its trial, or to fail by it."""
    if revised.config.hindsight or hindsight.is_open(revised.config):
        return True
    return revised.given.is_open and not (revised.config.replay or _reason_from_settings(revised))


def probe_and_choose(revised: Revised, supervisor: Supervisor) -> tuple[Revised, Answer | None]:
    """Returns a new run's final settings, and the probe's answer unless the simulator is an outside one."""
    if revised.config.external:
        return choose(revised, None), None
    found = supervisor.ask("probe", {"config": revised.config.table(), "goals": seeks_goals(revised)})
    chosen = choose(revised, found)
    if found["weights"] and chosen.config.network != revised.config.network:  # they size its segments
        return chosen, supervisor.ask("probe", {"config": chosen.config.table()})
    return chosen, answer_for(chosen.config, found)


def choose(revised: Revised, found: Answer | None) -> Revised:
    """Returns a new run's settings with the algorithm chosen, if that was open, and its defaults fitted."""
    config = revised.config
    facts = Facts(
        spec=EnvSpec.from_json(found["spaces"]) if found else external_spec(config),
        step=StepCost(*found["usual_step_s"]) if found and found["usual_step_s"] else None,
        steps=config.stop.steps,
        gpu=config.learner.device == "cuda" or (config.learner.device == "auto" and host_has_gpu()),
    )
    if not revised.given.is_open:
        return _fitted(revised, facts, found)
    if config.algo.name != DEFAULT:
        return _required_replay(revised, facts, found)
    if hindsight.can_relabel(found) and not _reason_from_settings(revised):
        assert found
        return _for_goals(revised, facts, found)
    was_stopped = found and found.get("debug") and not (found["steps"] or facts.spec.agents)
    untimed = "the probe did not time its steps" if was_stopped else None
    if found and found.get("goals") and (obstacle := found["goals"]["obstacle"]):
        log.warning("The environment has goals, but there can be no hindsight, as %s.", obstacle)
    if why := _reason_from_settings(revised) or untimed or _reason_from_facts(config, facts):
        return _named(revised, DEFAULT, why, facts)
    assert found
    return _soonest(revised, facts, found)


def answer_for(config: Config, found: Answer) -> Answer:
    """Returns the probe's answer as it would be under this config, which may ask for other copies."""
    return found if found["fixes_envs"] else found | {"envs": config.collector.envs}


def choice_lines(revised: Revised) -> list[str]:
    """Returns a sentence for each choice that was made for a new run."""
    lines = []
    for key, why in revised.origins.chosen.items():
        value = revised.given.choices[key].value
        choice = value if key == NAME else f"{key} = {json.dumps(value, default=str)}"
        lines.append(f"Chose {choice}, as {why}.")
    return lines


def _reason_from_settings(revised: Revised) -> str | None:
    """Returns why the settings alone keep a run with `DEFAULT`, if they do."""
    config, keys = revised.config, revised.given.learning_keys
    if config.algo.name != DEFAULT:
        return None
    reasons = {
        f"{auto.deciding_key(keys)} is a setting of its family": auto.deciding_key(keys),
        "network.log_std is a setting that a replay would ignore": "network.log_std" in keys,
        "an outside simulator plays through a gateway": config.external,
        "the run has self-play": config.selfplay.enabled,
        "the run has several agents": config.policies,
        "the run is in lockstep": config.staleness.lockstep,
        "it starts from another run's weights": config.starts_from_weights,
        f"{config.env.target} has a preset": has_preset(config.env.target),
    }
    return next((why for why, holds in reasons.items() if holds), None)


def _reason_from_facts(config: Config, facts: Facts) -> str | None:
    """Returns why no replay need be tried, if none does."""
    if facts.spec.agents:
        return "the environment has several agents"
    if facts.step is None:
        return f"{config.env.target} is a well-known id, whose steps count as cheap"
    return None if auto.is_costly(facts.step) else f"steps are cheap ({facts.step})"


def _soonest(revised: Revised, facts: Facts, found: Answer) -> Revised:
    """Chooses for an environment with costly steps: a replay, if one takes the run and would be quicker."""
    costly = f"steps are costly ({facts.step if found['steps'] else 'none ended in the probe'})"
    replay = next((replay for replay in auto.REPLAYS if replay.takes(facts.spec)), None)
    if replay is None:
        return _named(revised, DEFAULT, f"{costly}, but auto has no replay for such actions", facts)
    chosen = _replay_if_it_fits(
        revised, replay.name, (costly, "a replay needs far fewer of them"), facts, found
    )
    images = algorithm_of(chosen.config).has_images(facts.spec)
    if not chosen.config.replay or replay.finishes_sooner(facts, images=images):
        return chosen
    why = f"steps are cheap ({facts.step}) beside the time that {replay.name} would take to learn from each"
    return _named(revised, DEFAULT, why, facts)


def _for_goals(revised: Revised, facts: Facts, found: Answer) -> Revised:
    """Chooses a replay whatever a step costs, since without hindsight a goal may never be reached."""
    name = next((replay.name for replay in auto.REPLAYS if replay.takes(facts.spec)), auto.FOR_ANY_ACTIONS)
    return _replay_if_it_fits(revised, name, (hindsight.HAS_GOALS, "hindsight needs a replay"), facts, found)


def _replay_if_it_fits(
    revised: Revised, name: str, why: tuple[str, str], facts: Facts, found: Answer
) -> Revised:
    """Chooses that algorithm, or `DEFAULT` if it would refuse the run. `why` has a fact, and what follows."""
    try:
        chosen = _named(revised, name, ", and ".join(why), facts, found)
        record = Record.first(*with_choices(chosen.config, answer_for(chosen.config, found)))
        record.check_sizes()
        assert record.config.replay
        needed = record.algorithm.replay_bytes(record.policies, record.schema)
        require_room(needed, record.config.replay.replay_steps)
    except BadInput as error:
        refusal = re.split(r"[.;](?:\s|$)", str(error))[0]  # without the fix
        but = f"a replay would refuse the run: {refusal[0].lower()}{refusal[1:]}"
        return _named(revised, DEFAULT, f"{why[0]}, but {but}", facts)
    return chosen


def _required_replay(revised: Revised, facts: Facts, found: Answer | None) -> Revised:
    """Chooses by the actions, where the settings rule out `DEFAULT`. A misfit is refused later, by name."""
    keys, specs = revised.given.learning_keys, list(facts.spec.agents.values()) or [facts.spec]
    names = auto.choices_for(keys)
    fitting = [r.name for r in auto.REPLAYS if r.name in names and all(map(r.takes, specs))]
    if found and found.get("goals") and all(auto.has_setting(auto.FOR_ANY_ACTIONS, key) for key in keys):
        fitting.append(auto.FOR_ANY_ACTIONS)
    key = auto.deciding_key(keys)
    why = f"{key} is a setting of its family" if key else "the settings need a replay"
    return _named(revised, [*fitting, revised.config.algo.name][0], why, facts, found)


def _named(revised: Revised, name: str, why: str, facts: Facts, found: Answer | None = None) -> Revised:
    given = revised.given
    return _fitted(new_run(replace(given, fitted={NAME: Fitted(name, why), **given.fitted})), facts, found)


def _fitted(revised: Revised, facts: Facts, found: Answer | None) -> Revised:
    """Adds the defaults that follow from the facts, unless they would clash with the user's settings."""
    if choice := hindsight.fitted_hindsight(revised.config, found):  # first, as others may follow from it
        revised = new_run(replace(revised.given, fitted={**revised.given.fitted, **choice}))
    given = revised.given
    algorithm = algorithm_of(revised.config)
    fitted, cloned = algorithm.fitted_defaults(facts), algorithm.defaults_for_a_clone(facts)
    if fitted or cloned:
        with contextlib.suppress(BadInput):
            return new_run(
                replace(given, fitted={**given.fitted, **fitted}, inherited={**cloned, **given.inherited})
            )
    return revised
