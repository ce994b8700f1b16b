"""What a checkpoint remembers of the way there: the lineage of versions, and the orders carried out."""

from dataclasses import dataclass, field
from typing import Any

MAX_BRANCHES = 200


@dataclass
class History:
    """Within a branch, each version comes from the one before."""

    branches: list[dict[str, Any]] = field(default_factory=list)
    receipts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the order's id
    version: int | None = None  # the last one made

    def branch(self, how: str, first: int, epoch: int, parent: int | None, updates: int, steps: int) -> None:
        """`how` is start, resume or rollback."""
        where = {"how": how, "first": first, "epoch": epoch, "parent": parent}
        self.branches = [*self.branches, {**where, "updates": updates, "steps": steps}][-MAX_BRANCHES:]

    def parent(self, number: int, epoch: int) -> int | None:
        """None for the very first, and for those of a learner that died before its first checkpoint."""
        firsts = {branch["first"]: branch["parent"] for branch in self.branches if branch["epoch"] == epoch}
        return firsts.get(number, number - 1) if firsts else None
