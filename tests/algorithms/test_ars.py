import gymnasium as gym
import numpy as np
import pytest

from mqrl.algorithms.ars.trainer import direction_weights
from mqrl.errors import BadInput
from tests.support.known_answers import Counter
from tests.support.small_runs import assert_same_tensors, small_run

SHORT = {"max_episode_steps": 20}


def ars(env, kwargs=None, **settings):
    return small_run(env, "ars", kwargs, **{"network__hidden": [], "collector__vector": "python", **settings})


def obvious_generation(env, acting, algo, at_once):
    """Algorithm 2 of the paper, one episode at a time. Gives the new weights, and every observation."""
    names = sorted(name for name in acting if name.startswith(("encoder", "policy")))
    theta, seed, seen = (
        np.concatenate([acting[name].ravel() for name in names]),
        int(acting["orders.seed"]),
        [],
    )

    def tensors(flat):
        parts = np.split(flat, np.cumsum([acting[name].size for name in names]))
        return {name: part.reshape(acting[name].shape) for name, part in zip(names, parts, strict=False)}

    def play(w, env_seed):
        (obs, _), total, over = env.reset(seed=env_seed), 0.0, False
        while not over:
            seen.append(obs)
            x = ((obs - acting["inputs.mean"]) * acting["inputs.scale"]).clip(-10, 10)
            for layer in ("encoder.mlp.0", "encoder.mlp.2")[: len(names) // 2 - 1]:
                x = np.tanh(w[f"{layer}.weight"] @ x + w[f"{layer}.bias"])
            out = w["policy.weight"] @ x + w["policy.bias"]
            discrete = isinstance(env.action_space, gym.spaces.Discrete)
            obs, reward, *ends, _ = env.step(
                out.argmax() if discrete else env.action_space.high * out.clip(-1, 1)
            )
            total, over = total + reward, any(ends)
        return total

    trials = []
    for n in range(algo.directions):
        delta = np.random.RandomState(seed + n).standard_normal(len(theta))
        along = play(tensors(theta + algo.deviation.start * delta), seed + 2 * n)
        against = play(tensors(theta - algo.deviation.start * delta), seed + 2 * n + (at_once > 0))
        trials.append((along, against, delta))
    best = sorted(trials, key=lambda trial: -max(trial[:2]))[: algo.directions // 2]
    deviation = np.std([trial[:2] for trial in best])
    step = sum((along - against) * delta for along, against, delta in best)
    return tensors(theta + algo.lr.start / (len(best) * deviation) * step), np.array(seen, np.float64)


@pytest.mark.parametrize(
    ("env", "kwargs", "hidden", "envs"),
    [
        ("CartPole-v1", {}, [], 8),
        ("CartPole-v1", {}, [5], 3),
        ("Pendulum-v1", SHORT, [], 1),
        ("Pendulum-v1", SHORT, [6, 4], 4),
    ],
)
def test_a_generation_makes_the_step_of_the_slow_and_obvious_version(env, kwargs, hidden, envs):
    run = ars(env, kwargs, network__hidden=hidden, collector__envs=envs)
    seen = []
    for _ in range(2):  # the second with normalised observations
        weights, more = obvious_generation(gym.make(env, **kwargs), run.acting(), run.config.algo, envs // 2)
        run.train(1)
        seen += list(more)
        saved = run.trainer.save()
        assert_same_tensors({name: saved[name] for name in weights}, weights, atol=1e-5)
    assert saved["normalizer.count"] == len(seen) == run.steps
    np.testing.assert_allclose(saved["inputs.mean"], np.mean(seen, axis=0), atol=1e-5)
    np.testing.assert_allclose(saved["inputs.scale"], 1 / np.std(seen, axis=0), rtol=1e-4)


def test_only_the_best_directions_count_whatever_the_unit_of_reward():
    scores = np.array([[1.0, 0], [7, 3], [2, 2], [3, 7]])  # the best four have a deviation of 2
    for unit in (1e-9, 1, 1e9):
        assert direction_weights(unit * scores, 2) == pytest.approx([0, 1, 0, -1])


def test_when_all_trials_score_alike_the_weights_stay():
    run = ars("Counter")
    before = run.trainer.save()["policy.weight"]
    assert run.train(2)["skipped"] == 0
    assert (run.trainer.save()["policy.weight"] == before).all()


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
def test_a_restart_changes_nothing(optimizer):
    fading = {"kind": "linear", "start": 0.1, "end": 0.01, "steps": 2000}
    settings = {"algo__optimizer": optimizer, "algo__lr": fading, "algo__deviation": fading}
    straight, broken = (ars("Pendulum-v1", SHORT, **settings) for _ in range(2))
    straight.train(4)
    broken.train(2)
    broken.restart()
    broken.train(2)
    assert_same_tensors(broken.trainer.save(), straight.trainer.save())
    assert broken.acting()["orders.deviation"] == pytest.approx(0.1 - 0.09 * 4 * 16 * 20 / 2000)


def test_a_generation_keeps_its_directions_when_a_resume_changes_the_seed():
    run, resumed = ars("CartPole-v1", seed=1), ars("CartPole-v1", seed=2)
    resumed.restart(run.checkpoint())
    shares = run.batch()
    run.update(*shares)
    resumed.update(*shares)
    assert (resumed.acting()["policy.weight"] == run.acting()["policy.weight"]).all()


@pytest.mark.parametrize("vector", ["python", "native"])
def test_a_share_is_the_same_whoever_plays_it_and_whatever_they_played_before(vector):
    run = ars("CartPole-v1", collector__vector=vector)
    first = run.message(slot=0, share=0)
    assert run.message(slot=1, share=1) != first
    assert run.message(slot=1, share=0) == first


def test_a_share_that_is_interrupted_sends_nothing():
    assert ars("CartPole-v1").message(steps=3) is None


def test_upward_bytes_do_not_grow_with_the_network():
    """The manual gives this figure."""
    runs = [ars("CartPole-v1", network__hidden=h, collector__envs=16) for h in ([], [512, 512])]
    assert [len(run.message()) / 16 for run in runs] == [38, 38]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_a_trial_is_one_episode_in_every_autoreset_mode(mode):
    run = ars("uneven", {"mode": mode, "masks": "info"}, collector__envs=3, algo__gamma=0.5)
    share = run.collect()
    assert share["episodes"].tolist() == [[3, 3], [5, 5]]
    assert share["scores"].tolist() == [[1.75, 1.9375]]
    assert share["steps"] == 8


def test_an_endless_episode_is_cut():
    share = ars("Counter", {"length": -1}, collector__envs=2, algo__max_episode_steps=7).collect()
    assert share["episodes"].tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize(
    ("fault", "envs", "scores", "episodes"),
    [("obs", 2, [3, 3], 0), ("reward", 2, [5, 5], 2), ("raise", 2, [2, 2], 0), ("raise", 1, [2, 2], 0)],
)
def test_a_fault_shortens_its_trial_and_the_share_is_still_sent(fault, envs, scores, episodes):
    run = ars("Poisoned", {"fault": fault}, collector__envs=envs)
    share = run.accept(run.message())
    assert (share["scores"].tolist(), len(share["episodes"])) == ([scores], episodes)
    assert bool(run.sampler().failure) == (fault == "raise")


class Vast(Counter):
    def reward(self, action):
        return 1e200 if self.t == 2 else 1.0


class BadStart(Counter):
    """The first seed that it is given after 0 starts with NaN, every time."""

    cursed = None

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.cursed = self.cursed or seed
        return obs * np.nan if seed and seed == self.cursed else obs, info


def test_a_reward_that_the_learner_would_refuse_for_ever_is_left_out(caplog):
    assert (ars(f"{__file__}:Vast").collect()["scores"] == 4).all()
    assert "a reward that is NaN or past 1e38" in caplog.text


def test_a_share_whose_trials_cannot_start_is_played_from_another_start():
    run = ars(f"{__file__}:BadStart", collector__envs=1)
    assert run.message() is None
    assert run.collect()["scores"].tolist() == [[5, 5]]


def test_features_near_5000_and_near_a_thousandth_keep_their_deviation():
    run = ars("Features", {"length": 50})
    run.train(2)
    assert 1 / run.acting()["inputs.scale"][:2] == pytest.approx([10, 0.0001], rel=0.1)


@pytest.mark.parametrize(
    ("env", "kwargs", "settings"),
    [
        ("OneLegal", {}, {}),
        ("Strict", {"observation": "two", "action": "nested"}, {}),
        ("Strict", {"observation": "camera and joints"}, {"network__encoder": "mlp", "network__hidden": [4]}),
    ],
)
def test_masks_and_odd_spaces_get_valid_actions(env, kwargs, settings):
    run = ars(env, kwargs, **settings)
    assert run.train(2)["grad_norm"] > 0
    assert run.sampler().failure is None


def test_it_finds_the_best_of_box_actions_of_unlike_ranges():
    run = ars("Target", algo__lr={"kind": "linear", "start": 0.05, "end": 0.002, "steps": 1000})
    run.train(80)
    (action,) = run.best_action([1.0])
    assert (np.abs(action - [11.5, 0, 7]) <= [0.05, 0.001, 0]).all()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"network__memory": "gru"}, "cannot train network.memory"),
        ({"staleness__lockstep": True}, "repeatable as it is"),
        ({"archive__enabled": True}, "ars sends none"),
        ({"algo__directions": 0}, "algo.directions = 0"),
        ({"algo__epochs": 2}, "belongs to --algo ppo"),
        ({"algo__deviation": 0}, "algo.deviation"),
        ({"env__kwargs": {"observation": "48x64x3"}, "network__encoder": "nature"}, "Remove network.encoder"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cause(settings, words):
    with pytest.raises(BadInput, match=words):
        ars("Strict", **settings)
