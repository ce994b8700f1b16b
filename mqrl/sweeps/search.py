"""Asks Optuna which config to try next, and whether to prune one.

Each question gets a study of its own, built in memory from what the store holds. So Optuna keeps no state.
"""

import json
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, GridSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from mqrl.sweeps.file import size_of, values_of
from mqrl.sweeps.stored import Curve, Plan, StoredSweep

LEAST_RIVALS = 2  # the other configs that must have come as far, before one is pruned
KEPT_PERCENT = 100 / 3  # at each rung, as in successive halving (Li et al. 2020, "ASHA")
RANDOM_FIRST = (4, 10)  # TPE draws a third of its configs at random, within these bounds
REDRAWS = 1000  # of a config that has been tried already

optuna.logging.set_verbosity(optuna.logging.WARNING)


def propose(sweep: StoredSweep, config: int, configs: int) -> dict[str, Any]:
    """Returns the settings for the config of that number, in a sweep of so many.

    Under grid and random search they follow from the seed and the number, on whichever host.
    """
    space, seed = sweep.plan.space, sweep.plan.seed
    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    # If all are to be tried, a grid's order keeps hosts that draw at the same moment from drawing the same.
    is_grid = sweep.plan.method == "grid" or size_of(space) <= configs
    sampler = _grid(sweep.plan) if is_grid else _sampler(sweep.plan, config, configs)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    # A grid goes by the number of earlier trials, so those that are still being drawn must count too.
    known = range(config) if is_grid else sorted(sweep.configs)
    study.add_trials(_as_trial(sweep, other, distributions) for other in known)
    for attempt in range(1, REDRAWS):
        drawn = study.ask(distributions).params
        settings = {key: json.loads(drawn[key]) if "choices" in space[key] else drawn[key] for key in space}
        if sweep.plan.method == "grid" or settings not in sweep.configs.values():
            break
        study.sampler = RandomSampler(_seed(seed, config, attempt))
    return settings


def is_behind(sweep: StoredSweep, config: int, steps: float, curves: Mapping[int, Curve]) -> bool:
    """Returns whether a config's score after so many steps is outside the best third of the other configs'.

    `curves` has those of the trials that have not ended.
    """
    scores = {other: _scores_at(sweep, other, steps, curves) for other in sweep.configs}
    if len(own := scores.pop(config)) < min(sweep.plan.seeds, 2):  # one unlucky seed condemns no config
        return False
    pruner = optuna.pruners.PercentilePruner(KEPT_PERCENT, n_startup_trials=LEAST_RIVALS)
    study = optuna.create_study(direction="maximize", sampler=RandomSampler(), pruner=pruner)
    rivals = (fmean(values) for values in scores.values() if values)
    study.add_trials(create_trial(value=value, intermediate_values={0: value}) for value in rivals)
    trial = study.ask()
    trial.report(fmean(own), 0)
    return bool(trial.should_prune())


def _scores_at(sweep: StoredSweep, config: int, steps: float, curves: Mapping[int, Curve]) -> list[float]:
    """Returns the scores after so many steps of a config's seeds that have come so far. Higher is better.

    A trial that met its target earlier keeps its last score.
    """
    scores = []
    for trial in sweep.trials_of(config):
        result = sweep.results.get(trial)
        curve = result.curve if result else curves.get(trial)
        if curve and curve[0][0] <= steps and (steps <= curve[-1][0] or (result and result.reached)):
            x, y = np.array(curve).T
            scores.append(sweep.plan.sign * float(np.interp(steps, x, y)))
    return scores


def _grid(plan: Plan) -> BaseSampler:
    """Optuna shuffles a grid, so that pruning meets the good configs early too."""
    grid = {key: [_param(own, value) for value in values_of(own) or ()] for key, own in plan.space.items()}
    return GridSampler(grid, seed=_seed(plan.seed))


def _sampler(plan: Plan, config: int, configs: int) -> BaseSampler:
    if plan.method == "random":
        return RandomSampler(_seed(plan.seed, config))
    first = min(max(configs // 3, RANDOM_FIRST[0]), RANDOM_FIRST[1])
    return TPESampler(n_startup_trials=first, constant_liar=True, seed=_seed(plan.seed, config))


def _as_trial(sweep: StoredSweep, config: int, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """Returns a config as TPE is to see it: the finished first, then the pruned by how far they came.

    A failed one ranks last. As a failure it would be ignored, and its like would be drawn again and again.
    """
    if config not in sweep.configs:
        return create_trial(state=TrialState.FAIL)
    params = {key: _param(sweep.plan.space[key], value) for key, value in sweep.configs[config].items()}
    known: dict[str, Any] = {"params": params, "distributions": distributions}
    standing, sign = sweep.standing(config), sweep.plan.sign
    if standing.state == "open":
        return create_trial(state=TrialState.RUNNING, **known)
    if standing.state == "failed" or standing.score is None:
        return create_trial(state=TrialState.PRUNED, **known)
    if standing.state == "finished":
        return create_trial(value=sign * standing.score, **known)
    steps = sum(sweep.results[trial].steps for trial in sweep.trials_of(config) if trial in sweep.results)
    at_rung = {steps.bit_length(): sign * standing.score}  # each rung is twice as far as the one before
    return create_trial(state=TrialState.PRUNED, intermediate_values=at_rung, **known)


def _distribution(dimension: Mapping[str, Any]) -> BaseDistribution:
    if "choices" in dimension:
        return CategoricalDistribution([_param(dimension, choice) for choice in dimension["choices"]])
    kind = IntDistribution if isinstance(dimension["low"], int) else FloatDistribution
    return kind(dimension["low"], dimension["high"], log=dimension["log"])


def _param(dimension: Mapping[str, Any], value: Any) -> Any:
    """Returns a value as Optuna holds it. A choice is its JSON, since it may be a list or a table."""
    return json.dumps(value, sort_keys=True) if "choices" in dimension else value


def _seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
