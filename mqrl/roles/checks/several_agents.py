"""Plays an environment of several agents at random, and says what is wrong with it."""

import time
from collections import defaultdict

import numpy as np

from mqrl.acting.random_actor import RandomActor
from mqrl.acting.roster import listed
from mqrl.acting.seats import Episode, Move, decide
from mqrl.envs.batch import Misbehaved
from mqrl.envs.table import Tables
from mqrl.roles.checks.findings import Finding, failed, ok, warning
from mqrl.roles.checks.trial import MAX_S, MAX_STEPS, REPEATED_STEPS, outside_its_space, seeding
from mqrl.run.patience import Patience
from mqrl.wire.spaces import EnvSpec


def examine_tables(envs: Tables, patience: Patience) -> list[Finding]:
    envs.reset(0)
    names, specs, rng = list(envs.spec.agents), list(envs.spec.agents.values()), np.random.default_rng(0)
    kinds = defaultdict(list)
    for name, spec in zip(names, specs, strict=True):
        kinds[f"observations {spec.observation!s:.200}, actions {spec.action!s:.200}"].append(name)
    found = [ok("spaces", f"{listed(agents)}: {kind}") for kind, agents in list(kinds.items())[:8]]
    actors, table = [RandomActor(spec, rng) for spec in specs], envs.tables[0]
    steps, returns, deadline = 0, [], time.monotonic() + MAX_S
    try:
        episode = Episode(table, table.reset())
        while steps < MAX_STEPS and (steps < 2 or time.monotonic() < deadline):
            patience.sleep(0)
            envs.on_progress()
            steps += 1
            moves = episode.step({n: decide(actors[n], [episode.seats[n]])[0] for n in episode.to_move})
            for agent, move in moves.items():
                observed = None if envs.spec.game else specs[agent]  # a game's sights are mqrl's own work
                if fault := _fault(move, observed):
                    raise Misbehaved(f"Agent {names[agent]!r}'s {fault}")
            if not episode.to_move:
                returns.append(episode.mean_return(range(len(names))) or 0.0)
                episode = Episode(table, table.reset())
        twice = zip(_opening(envs, patience), _opening(envs, patience), strict=False)
        differs = next((n for n, (first, second) in enumerate(twice) if first != second), None)
    except Misbehaved as error:
        return [*found, failed("steps", f"Step {steps}: {error}")]
    how = "taking turns" if envs.spec.turn_based else "moving at once"
    found.append(ok("steps", f"{steps:,} with random legal actions, {len(names)} agents {how}"))
    episodes = (
        ok("episodes", f"{len(returns):,} ended; random play scores {np.mean(returns):.4g} an agent")
        if returns
        else warning("episodes", f"None ended in {steps:,} steps, and no return shows until one does.")
    )
    return [*found, episodes, seeding(differs, "seed your generator with `seed`")]


def _fault(move: Move, spec: EnvSpec | None) -> str | None:
    for leaf, values in zip(spec.observation.leaves, move.sight.obs, strict=True) if spec else ():
        if fault := outside_its_space(leaf, values):
            return fault
    return None if np.isfinite(move.reward) else f"reward is {move.reward}. Return finite rewards."


def _opening(envs: Tables, patience: Patience) -> list[int]:
    """A digest of the reset and of each of the first steps, with the same seed and draws each time."""
    table, rng, deadline = envs.tables[0], np.random.default_rng(0), time.monotonic() + MAX_S / 2
    actors = [RandomActor(spec, rng) for spec in envs.spec.agents.values()]
    episode = Episode(table, table.reset(0))
    digests: list[int] = []
    while True:
        seen = [(s.total, s.sight and tuple(leaf.tobytes() for leaf in s.sight.obs)) for s in episode.seats]
        digests.append(hash(tuple(seen)))
        if not episode.to_move or episode.length == REPEATED_STEPS or time.monotonic() > deadline:
            return digests
        patience.sleep(0)
        envs.on_progress()
        episode.step({n: decide(actors[n], [episode.seats[n]])[0] for n in episode.to_move})
