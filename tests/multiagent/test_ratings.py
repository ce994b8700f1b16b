import numpy as np
import pytest

from mqrl.multiagent.league import rating_gap, verdict


def play_gate(rng, odds, games=200, each_round=16):
    """`odds` are those of a loss, a draw and a win."""
    results = []
    while (passed := verdict(results, games, 0.55) if results else None) is None:
        results += rng.choice([0, 0.5, 1], min(each_round, games - len(results)), p=odds).tolist()
    return passed, len(results)


def test_exactly_the_threshold_passes_and_half_a_point_less_does_not():
    assert verdict([1, 0] * 90 + [1] * 20, 200, 0.55) is True
    assert verdict([1, 0] * 90 + [1] * 19 + [0.5], 200, 0.55) is False


def test_a_close_match_goes_on_and_a_few_wins_prove_nothing():
    assert verdict([1, 0] * 50, 200, 0.55) is None
    assert verdict([1] * 6, 200, 0.55) is None
    assert verdict([0.5] * 32, 200, 0.55) is None


def test_a_clear_result_stops_early_on_either_side():
    rng = np.random.default_rng(0)
    for odds, right in (((0.1, 0, 0.9), True), ((0.8, 0, 0.2), False)):
        passed, games = zip(*(play_gate(rng, odds) for _ in range(200)), strict=True)
        assert set(passed) == {right}
        assert np.mean(games) < 40


def test_early_stops_hardly_add_to_the_equals_that_pass():
    # With all 200 games played, 110 wins or more come up for 8.9% of equals (binomial).
    rng = np.random.default_rng(1)
    assert np.mean([play_gate(rng, (0.5, 0, 0.5))[0] for _ in range(2000)]) == pytest.approx(0.089, abs=0.02)


def test_ratings_follow_elo_and_a_clean_sweep_is_finite():
    assert rating_gap([1, 0, 0.5]) == rating_gap([]) == 0
    assert rating_gap([1] * 10_000 + [0] * 1000) == pytest.approx(400, abs=0.1)
    assert [rating_gap([1] * 9), -rating_gap([0] * 9)] == pytest.approx([400 * np.log10(19)] * 2)
