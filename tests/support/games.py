"""Small self-play runs in this process."""

import numpy as np

from mqrl.run.configure import load_config
from mqrl.run.stored.champions import promote
from mqrl.wire.tensors import dump_tensors
from tests.support.in_process import InProcessRun, first_record
from tests.support.servers import wait_until

TIC_TAC_TOE = "OpenSpiel/tic_tac_toe"
_SMALL = {"learner.device": "cpu", "network.encoder": "mlp", "network.hidden": [16], "collector.envs": 4}
PPO = {"selfplay.enabled": True, "collector.segment_steps": 30, "algo.epochs": 1, "algo.minibatches": 1}
DQN = {
    "algo.name": "dqn", "selfplay.enabled": True, "collector.segment_steps": 30, "algo.replay_steps": 2000,
    "algo.warmup_steps": 32, "algo.minibatch_size": 16, "algo.samples_per_step": 1,
}  # fmt: skip
ALPHAZERO = {
    "algo.name": "alphazero", "collector.segment_steps": 8, "algo.simulations": 6, "algo.min_games": 0,
    "algo.minibatch_size": 16, "algo.samples_per_step": 2, "algo.replay_steps": 500,
}  # fmt: skip


def game_record(target, settings):
    return first_record(load_config(target, _SMALL | settings))


def game_run(settings, target=TIC_TAC_TOE):
    run = InProcessRun(load_config(target, _SMALL | settings))
    run.trainer.weights()  # as the learner's first version does, this takes the first look for champions
    return run


def make_champion(run, number, bias=None):
    """Promotes the present weights. With `bias`, the champion's logits are those whatever it sees."""
    parts = run.trainer.weights()
    if bias is not None:
        head = {"policy.weight": 0 * parts["acting"]["policy.weight"], "policy.bias": np.float32(bias)}
        parts = {**parts, "acting": parts["acting"] | head}
    promote(run.objects, number, {part: dump_tensors(own) for part, own in parts.items()})
    seen = getattr(run.trainer, "_pool", run.trainer)._champions
    wait_until(lambda: seen.champions()[-1:] == [number], what="the learner to see the champion")


def watch_games(run):
    """Returns a list that gets (copy, moves) of each game that ends."""
    games = []
    for n, copy in enumerate(run.envs().copies):

        def step(actions, n=n, copy=copy, step=copy.step):
            result = step(actions)
            games.extend([] if result.to_move else [(n, copy.state.history())])
            return result

        copy.step = step
    return games
