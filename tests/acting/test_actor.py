import numpy as np
import pytest
from gymnasium import spaces

from mqrl.acting.actions import leaf_actions, to_env
from mqrl.acting.actor import Actor
from mqrl.acting.evaluation import FIRST_SEED, Score, play
from mqrl.envs.describe import describe
from mqrl.envs.make import make_batch
from mqrl.run.configure import load_config
from tests.support.known_answers import box, require_declared_form
from tests.support.parts import net_spec_for

DRAWS = 40_000  # a frequency's standard error is then at most 0.0025


class Fixed:
    """A network that always gives the same output."""

    def __init__(self, out):
        self.out = np.float32(out)

    def load(self, acting):
        pass

    def __call__(self, obs, state):
        return np.tile(self.out, (len(state), 1)), state


def actor_of(action, out, log_std=()):
    net_spec = net_spec_for(describe(box(1), action))
    actor = Actor(net_spec, Fixed(out), np.random.default_rng(0))
    actor.load({"log_std": np.float32(log_std)})
    return actor


def draw(actor, mask=None, **options):
    masks = None if mask is None else np.tile(np.array(mask, bool), (DRAWS, 1))
    return actor.act([np.zeros((DRAWS, 1), np.float32)], masks, actor.blank_state(DRAWS), **options)


@pytest.mark.parametrize("shift", [0, 500, -500])
@pytest.mark.parametrize(
    ("mask", "chances"), [(None, [0.1, 0.2, 0.3, 0.4]), ([0, 1, 1, 0], [0, 0.4, 0.6, 0])]
)
def test_options_are_drawn_as_often_as_their_probabilities_say(mask, chances, shift):
    decision = draw(actor_of(spaces.Discrete(4, start=3), np.log([1, 2, 3, 4]) + shift), mask)
    picked = decision.action[0] - 3
    assert np.bincount(picked, minlength=4) / DRAWS == pytest.approx(chances, abs=0.01)
    np.testing.assert_allclose(np.exp(decision.logp), np.take(chances, picked), rtol=1e-3)


def test_the_choices_of_one_action_are_independent():
    decision = draw(actor_of(spaces.MultiDiscrete([2, 3]), np.log([1, 3, 1, 1e9, 4])), [1, 1, 1, 0, 1])
    chances = np.outer([0.25, 0.75], [0.2, 0, 0.8]).ravel()
    picked = decision.action[0] @ [3, 1]
    assert np.bincount(picked) / DRAWS == pytest.approx(chances, abs=0.01)
    np.testing.assert_allclose(np.exp(decision.logp), chances[picked], rtol=1e-4)


def test_floats_are_gaussian_and_are_recorded_before_they_are_cut_to_the_bounds():
    mean, std = np.array([0.5, -1]), np.array([0.1, 1])
    decision = draw(actor_of(box(2, low=-1, high=1), mean, np.log(std)))
    z = (decision.continuous - mean) / std
    assert z.mean(axis=0) == pytest.approx([0, 0], abs=0.02)
    assert np.cov(z.T) == pytest.approx(np.eye(2), abs=0.03)
    density = np.exp(-(z**2) / 2) / (std * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(decision.logp, np.log(density).sum(axis=1), atol=1e-4)
    np.testing.assert_allclose(decision.action[0], decision.continuous.clip(-1, 1))


def test_deterministic_play_takes_the_best_legal_option_and_the_mean():
    actor = actor_of(spaces.Tuple([spaces.Discrete(3), box(1, low=10, high=12)]), [1, 1000, 2, 0.5], [0])
    choice, real = draw(actor, [1, 0, 1], deterministic=True).action
    assert (choice == 2).all()
    assert (real == 11.5).all()


def test_a_network_that_gives_nan_still_takes_legal_actions():
    actor = actor_of(spaces.Tuple([spaces.Discrete(3), box(1)]), [np.nan] * 4, [0])
    choice, real = draw(actor, [0, 1, 0]).action
    assert (choice == 1).all()
    assert np.isfinite(real).all()


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (box(1, low=10, high=12), [10, 10, 11, 12, 12]),
        (box(1, low=7, high=7), [7, 7, 7, 7, 7]),
        (box(1, low=-3, high=5, dtype=np.int8), [-3, -3, 1, 5, 5]),
        (box(1), [-50, -1, 0, 1, 50]),
        (box(1, low=-3e38, high=3e38), [-50, -1, 0, 1, 50]),
        (box(1, dtype=np.int64), [-50, -1, 0, 1, 50]),
        (box(1, dtype=np.int32), [-50, -1, 0, 1, 50]),
        (box(1, low=5), [5, 5, 6, 7, 56]),
        (box(1, high=-5), [-56, -7, -6, -5, -5]),
    ],
    ids=str,
)
def test_floats_are_spread_over_the_bounds_that_there_are(space, expected):
    real = np.float32([[-50], [-1], [0], [1], [50]])
    (actions,) = to_env(leaf_actions(describe(box(1), space)), np.zeros((5, 0), int), real)
    assert actions.ravel().tolist() == expected
    for action in actions:
        require_declared_form(space, action)


def played(target, kwargs, episodes, max_steps=100):
    envs = make_batch(load_config(target, {"env.kwargs": kwargs}), 3)
    return play(envs, actor_of(spaces.Discrete(2), [0, 1]), episodes, max_steps, bool)


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_evaluation_does_not_favour_short_episodes(mode):
    score = played("tests.support.known_answers:uneven", {"mode": mode}, 5)
    assert score == Score([3, 5, 7, 3, 5], [3, 5, 7, 3, 5], 0, [{}] * 5)


def test_evaluation_cuts_long_episodes_and_counts_them():
    assert played("tests.support.known_answers:uneven_copy", {}, 3, max_steps=5) == Score(
        [3, 5, 5], [3, 5, 5], 1, [{}] * 3
    )


def test_each_episode_of_an_evaluation_has_a_fixed_seed_of_its_own():
    score = played("tests.support.known_answers:Strict", {"length": 1, "action": "two"}, 5)
    generators = [np.random.default_rng(FIRST_SEED + n) for n in range(5)]
    assert score.returns == [(rng.integers(2**31), rng.random())[1] for rng in generators]


# From a table of Student's t at 97.5%.
@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (6, 2.571), (10, 2.262), (101, 1.984)])
def test_the_interval_is_students(count, t):
    returns = np.arange(count, dtype=float)
    low, high = Score(returns.tolist(), [], 0, []).interval
    assert (low + high) / 2 == pytest.approx(returns.mean())
    assert (high - low) / 2 == pytest.approx(t * returns.std(ddof=1) / count**0.5, rel=1e-3)


def test_one_episode_has_no_interval():
    assert Score([1.0], [1], 0, [{}]).interval is None
