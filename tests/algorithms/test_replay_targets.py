"""What the replay algorithms aim their values at, from real segments in a real replay."""

import numpy as np
import pytest
import torch

from tests.support.small_runs import fitting_action, small_run, steps_of

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED", "python"]
# By the rewards summed, with gamma 0.5, rewards of 1 and Q fixed at 8.
BOOTSTRAPPED, TERMINAL = {3: 2.75, 2: 3.5, 1: 5}, {3: 1.75, 2: 1.5, 1: 1}


def uneven(algo, mode, kwargs, **settings):
    """Three environments, with episodes of 3, 5 and 7 steps, and linear networks."""
    env, more = ("uneven_copy", {}) if mode == "python" else ("uneven", {"mode": mode})
    settings = {"collector__envs": 3, "collector__segment_steps": 4, "network__hidden": [], **settings}
    if algo in ("dqn", "rainbow"):
        settings["algo__dueling"] = False
    if algo == "sac":
        settings["algo__atoms"] = 1
    return small_run(env, algo, {**kwargs, **more}, algo__gamma=0.5, **settings)


@torch.no_grad()
def fix_q(network, values):
    """One value for each option, or one for all floats."""
    values = torch.tensor(values, dtype=torch.float32)
    network.policy.weight.zero_()
    if hasattr(network, "critic"):
        network.critic.weights[0].zero_()
        network.critic.biases[0].fill_(0 if len(values) > 1 else values[0])
        if len(values) > 1:
            network.critic.weights[0][:, -len(values) :, 0] = values
            network.policy.bias.copy_(values)
        if hasattr(network, "log_temperature"):
            network.log_temperature.fill_(-100)
    elif len(network.support) == 1:
        network.policy.bias.copy_(values)
    else:
        options = len(network.policy.bias) // len(network.support)
        network.policy.bias.copy_(
            100 * ((network.support - values.expand(options)[:, None]).abs() < 0.01).flatten()
        )


def targets(run):
    found = run.trainer.targets(run.remembered())
    if found.ndim == 2 and found.shape[1] > 1:
        found = found @ run.trainer.network.support
    return found.flatten().numpy()


def remember_with_gaps(run):
    """Two collectors take turns, and lose a segment each. Returns what was kept, and for each of its steps
    the steps left in its episode and those that its collector delivered from there on without a gap."""
    lengths, dropped = [4, 4, 1, 1, 4, 2, 4, 3, 4, 4, 1, 4], {(0, 4), (1, 8)}
    kept, left, room = [], [], []
    for n, length in enumerate(lengths):
        for slot in (0, 1):
            segment = run.collect(slot, length)
            if (slot, n) in dropped or segment is None:
                continue
            gap = min([len(lengths), *(m for s, m in dropped if s == slot and m > n)])
            kept.append(segment)
            for t, env in zip(*segment["valid"].nonzero(), strict=True):
                left.append(3 + 2 * env - int(segment["obs.0"][t, env, 0]))
                room.append(sum(lengths[n:gap]) - t)
            run.trainer.remember([segment])
    return kept, np.array(left), np.array(room)


@pytest.mark.parametrize("replay_steps", [4000, 150])
@pytest.mark.parametrize("end", ["truncated", "terminated"])
@pytest.mark.parametrize("mode", MODES)
def test_three_step_targets_are_exact_across_edges_gaps_and_wraps(replay_algo, mode, end, replay_steps):
    kwargs = {"end": end, "action": fitting_action(replay_algo)}
    run = uneven(replay_algo, mode, kwargs, algo__replay_steps=replay_steps)
    kept, left, room = remember_with_gaps(run)
    for network in (run.trainer.network, run.trainer.target):
        fix_q(network, [8])
    summed = np.minimum(np.minimum(left, room), 3)
    terminal = (summed == left) & (end == "terminated")
    expected = [(TERMINAL if over else BOOTSTRAPPED)[n] for n, over in zip(summed, terminal, strict=True)]

    held, batch = run.trainer.replay.steps, run.remembered()
    assert held == len(expected) if replay_steps == 4000 else 70 < held < len(expected)
    np.testing.assert_allclose(targets(run), expected[-held:], rtol=1e-5)
    np.testing.assert_array_equal(batch.obs[0], steps_of(kept, "obs.0")[-held:])
    ahead, goes_on = (batch.next_obs[0] - batch.obs[0])[:, 0].numpy(), ~terminal[-held:]
    np.testing.assert_array_equal(ahead[goes_on], summed[-held:][goes_on])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {}),
        ("dqn", {"algo__double": False}),
        ("rainbow", {"algo__value_range": [0, 1000], "algo__atoms": 101}),
        ("ddpg", {}),
        ("td3", {}),
    ],
)
def test_an_illegal_action_worth_a_thousand_reaches_no_target_or_first_priority(algo, settings, mode):
    q = np.array([10, 20, 1000])
    more = {"algo__noisy": False} if algo == "rainbow" else {}
    run = uneven(algo, mode, {"masks": "rota"}, algo__n_steps=1, algo__prioritized=True, **settings, **more)
    for network in (run.trainer.network, run.trainer.target):
        fix_q(network, q)
    kept = remember_with_gaps(run)[0]
    t = steps_of(kept, "obs.0")[:, 0].astype(int)
    expected = 1 + 0.5 * q[(t + 1) % 3]
    np.testing.assert_array_equal(steps_of(kept, "choice")[:, 0], t % 3)
    np.testing.assert_allclose(targets(run), expected, rtol=1e-4)
    np.testing.assert_allclose(steps_of(kept, "priority"), abs(expected - q[t % 3]), rtol=1e-4)


@pytest.mark.parametrize(("double", "expected"), [(True, 1 + 0.5 * 2), (False, 1 + 0.5 * 6)])
def test_with_double_q_the_online_network_picks_the_action(double, expected):
    run = uneven("dqn", "python", {}, algo__n_steps=1, algo__double=double)
    run.trainer.remember([run.collect()])
    fix_q(run.trainer.network, [9, 0])
    fix_q(run.trainer.target, [2, 6])
    np.testing.assert_allclose(targets(run), expected)


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_the_lower_critic_makes_the_target_from_clipped_and_scaled_rewards(algo):
    settings = {"algo__n_steps": 1, "algo__clip_rewards": 0.5, "algo__reward_scale": 6}
    run = uneven(algo, "python", {"action": "one float"}, **settings)
    run.trainer.remember([run.collect()])
    for network in (run.trainer.network, run.trainer.target):
        fix_q(network, [8])
    run.trainer.target.critic.biases[0][1] = 4
    np.testing.assert_allclose(targets(run), 3 + 0.5 * 4)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("algo", "action", "settings"),
    [
        ("dqn", "discrete from -2", {}),
        # Wide enough for no atom to be cut off.
        ("rainbow", "two", {"algo__noisy": False, "algo__value_range": [-30, 30]}),
        ("ddpg", "float64", {}),
        ("ddpg", "nested", {}),
    ],
)
def test_first_priorities_are_the_learners_errors_with_equal_weights(algo, action, settings, backend):
    kwargs = {"observation": "nested", "action": action, "length": 5}
    run = small_run("Strict", algo, kwargs, collector__backend=backend, **settings)
    run.train(2)
    run.trainer.load_weights(run.trainer.save())
    segment = run.collect(slot=1)
    run.trainer.replay.add(segment)
    errors = run.trainer.learn(run.remembered())["error"].detach().abs()
    np.testing.assert_allclose(segment["priority"].ravel(), errors[-128:], atol=1e-4)


def test_sacs_log_density_is_that_of_a_gaussian_through_tanh():
    run = small_run("Features", "sac", algo__hold_steps=1)
    run.train(2)
    trainer, batch = run.trainer, run.remembered()
    with torch.no_grad():
        trainer.network.policy.bias[2:] = -1
        action, logp = trainer.sample_action(trainer.network.inputs(batch.obs))
        mean, log_std = trainer.network(batch.obs, torch.zeros(0))[0].chunk(2, dim=1)
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    np.testing.assert_allclose(logp, squashed.log_prob(action).sum(1), atol=1e-3)
    played = run.actor().act([batch.obs[0].numpy()], None, np.zeros((len(mean), 0))).continuous
    for drawn in (action, torch.from_numpy(played)):
        noise = (drawn.atanh() - mean) / log_std.exp()
        assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.15)
