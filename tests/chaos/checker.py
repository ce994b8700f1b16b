"""Judges a run by what Redis accepted and what the surviving model trained on, not by its ledger."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.witness import Publication, Span


@dataclass(frozen=True)
class Evidence:
    """Of a run whose settings let nothing be dropped, and whose learner stopped after its collectors."""

    accepted: Sequence[Span]  # in the order of the log
    trained: Sequence[Span]
    excused: Collection[Span]  # what a wiped Redis held, a failover dropped or a corrupt checkpoint covered
    told: Mapping[int, int]  # by sender, the steps that the last Redis knows it to have sent
    published: Sequence[Publication]
    ledger: Mapping[str, int]


@dataclass(frozen=True)
class Verdict:
    twice: list[Span]
    strangers: list[Span]  # trained on, and never accepted
    vanished: list[Span]  # missing, with no fault to excuse it
    missing_steps: int  # excused or not
    traceable_steps: int  # those of them that the ledger must count as lost
    falls: list[tuple[int, int]]  # a version number, and the next one that was published
    disagreements: list[str]

    @property
    def problems(self) -> list[str]:
        found = {
            "segments counted twice": self.twice,
            "segments trained on that Redis never accepted": self.strangers,
            "segments missing with no excuse": self.vanished,
            "version numbers that did not rise": self.falls,
        }
        return [f"{len(v)} {what}: {v[:5]}" for what, v in found.items() if v] + self.disagreements


def judge(evidence: Evidence) -> Verdict:
    """A loss is traceable if its sender's count of steps reached the last Redis, or a later segment did.

    What remains are the last segments of a collector that ended before it could tell a Redis that survived.
    """
    times = Counter(evidence.trained)
    read = max((n + 1 for n, span in enumerate(evidence.accepted) if span in times), default=0)
    missing = [span for span in evidence.accepted[:read] if span not in times]
    queued = evidence.accepted[read:]
    reach = dict(evidence.told)
    for span in (*times, *queued):
        reach[span.sender] = max(reach.get(span.sender, 0), span.end)
    traceable = [span for span in missing if span.end <= reach.get(span.sender, 0)]

    ledger = evidence.ledger
    expected = {
        "consumed": (_steps(evidence.trained),) * 2,
        "queued": (_steps(queued),) * 2,
        "dropped": (0, 0),
        "quarantined": (0, 0),
        "lost": (_steps(traceable), _steps(missing)),
    }
    disagreements = [
        f"the ledger has {ledger[fate]} steps {fate}, not {least if least == most else f'{least} to {most}'}"
        for fate, (least, most) in expected.items()
        if not least <= ledger[fate] <= most
    ]
    if ledger["produced"] != sum(ledger[fate] for fate in expected):
        disagreements.append(f"the ledger does not balance: {ledger}")
    return Verdict(
        twice=[span for span, count in times.items() if count > 1],
        strangers=sorted(times.keys() - set(evidence.accepted)),
        vanished=[span for span in missing if span not in evidence.excused],
        missing_steps=_steps(missing),
        traceable_steps=_steps(traceable),
        falls=_falls(evidence.published),
        disagreements=disagreements,
    )


def judge_replay(
    accepted: Sequence[Span], remembered: Sequence[tuple[int, int]], held: Sequence[Span]
) -> list[str]:
    """Of a run that lost nothing, whose replay never filled. `remembered` has (sender, step) of each row."""
    found, expected = Counter([*remembered, *_each_step(held)]), set(_each_step(accepted))
    wrong = {
        "steps kept twice": [step for step, count in found.items() if count > 1],
        "steps kept that Redis never accepted": sorted(found.keys() - expected),
        "steps neither in the replay nor held": sorted(expected - found.keys()),
    }
    return [f"{len(steps)} {what}: {steps[:5]}" for what, steps in wrong.items() if steps]


def _each_step(spans: Sequence[Span]) -> list[tuple[int, int]]:
    return [(span.sender, step) for span in spans for step in range(span.first, span.end)]


def _steps(spans: Sequence[Span]) -> int:
    return sum(span.steps for span in spans)


def _falls(published: Sequence[Publication]) -> list[tuple[int, int]]:
    """The same version may come again, when a learner retries on a Redis that has forgotten the first try."""
    return [
        (before.number, after.number)
        for before, after in pairwise(published)
        if after.number <= before.number and (after.number, after.weights) != (before.number, before.weights)
    ]
