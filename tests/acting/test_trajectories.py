"""Made-up steps, whose observation is one number, against the arrays that the builder makes of them."""

import numpy as np
from gymnasium import spaces

from mqrl.acting.trajectories import Transition, build_trajectory, pack_fragments
from mqrl.envs.describe import IN_INFO, describe
from mqrl.wire.trajectory import TrajectorySchema

SCHEMA = TrajectorySchema(describe(spaces.Discrete(50, start=1), spaces.Discrete(3), IN_INFO), 3, 2, 0, 0)


def stack(seen):
    """Only the last option is ever legal."""
    return [np.array(seen)], np.tile([False, False, True], (len(seen), 1))


def steps(first, count, **ending):
    own = [Transition(obs, b"", [2], [], 0.0, obs, next_obs=obs + 1) for obs in range(first, first + count)]
    for name, value in ending.items():
        setattr(own[-1], name, value)
    return own


def checked(arrays):
    SCHEMA.check(arrays, SCHEMA.steps(arrays))
    return arrays


def test_a_short_column_has_its_next_observation_and_then_padding_that_is_legal():
    arrays = checked(build_trajectory([steps(10, 3), steps(20, 1)], SCHEMA, stack))
    assert arrays["obs.0"].T.tolist() == [[10, 11, 12, 13], [20, 21, 1, 1]]
    assert arrays["valid"].T.tolist() == [[True, True, True], [True, False, False]]
    assert not arrays["truncated"].any()


def test_final_observations_come_in_the_order_of_time_and_not_of_columns():
    columns = [steps(10, 2, truncated=True), steps(20, 1, truncated=True) + steps(30, 1, terminated=True)]
    arrays = checked(build_trajectory(columns, SCHEMA, stack))
    assert arrays["final.0"].tolist() == [21, 12]
    assert arrays["terminated"].T.tolist() == [[False, False], [False, True]]


def test_a_fragment_that_stops_before_its_trajectory_does_is_truncated():
    first, second = map(checked, pack_fragments([steps(10, 2), steps(20, 5)], SCHEMA, stack))
    assert first["obs.0"].T.tolist() == [[10, 11, 20, 21], [21, 22, 23, 24]]
    assert (np.argwhere(first["truncated"]).tolist(), first["final.0"].tolist()) == ([[1, 0]], [12])
    assert second["obs.0"].T.tolist() == [[24, 25], [1, 1]]
