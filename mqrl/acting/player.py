"""An algorithm's collecting half, as the collector sees it."""

from collections.abc import Callable
from typing import Protocol

from mqrl.wire.tensors import Tensors


class Player(Protocol):
    @property
    def episodes(self) -> int:
        """That have ended so far."""

    @property
    def failure(self) -> Exception | None:
        """What an environment raised. The steps before it are still sent."""

    def load(self, acting: Tensors) -> None:
        """Takes the acting part of a version."""

    def begin(self, rank: int, fleet: int) -> None:
        """Before each segment. It is number `rank` of `fleet`: of the living collectors, or of the shares."""

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """A segment, cut short once `should_end`, or None if there is nothing to send."""
