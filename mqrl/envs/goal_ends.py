"""Works out from a copy's real steps which relabelled ones end an episode, where no method of its own says.

A step's gap is how far its reward is from that of an exact match with its goal.
"""

import math


class GoalEnds:
    """What a copy has shown of its episodes' ends, under its present arguments."""

    def __init__(self) -> None:
        self.graded = False  # whether some misses pay more than others, as where rewards follow the distance
        self.unannounced = False  # whether one ended at its goal where no `compute_terminated` said so
        self.nearest_miss = math.inf  # the least gap of a step that went on
        self._goes_on = self._tells_success = False
        self._widest_end = -1.0  # the greatest gap, below that one, of a step that ended in success

    @property
    def goes_on(self) -> bool | None:
        """Whether episodes go on at their goal, or None if none has shown it either way."""
        return self._goes_on or (False if self.unannounced else None)

    def add_end(self, gap: float, success: bool | None, *, announced: bool, early: bool) -> None:
        """Notes a step that terminated. `success` is None if unknown, and `early` rules out a time-out."""
        self._tells_success |= success is not None
        self.unannounced |= bool(success) and not announced
        if (early if success is None else success) and gap < self.nearest_miss:
            self._widest_end = max(self._widest_end, gap)

    def add_step(self, gap: float, success: bool | None) -> None:
        """Notes a step that could have succeeded, and after which its episode went on."""
        self._tells_success |= success is not None
        self._goes_on |= not gap or (self.graded and bool(success))
        self.nearest_miss = min(self.nearest_miss, gap)
        if gap <= self._widest_end:  # that end had another cause
            self._widest_end = -1.0

    def is_reached(self, gap: float) -> bool:
        """Whether a relabelled step is to end its episode, unless episodes prove to go on.

        Under graded rewards, real steps may never match exactly. Only their `info` could then take the guess
        back, so without that it is not made.
        """
        if not self.graded:
            return not gap
        return gap <= self._widest_end or (not gap and self._tells_success)
