"""One round: start a cluster, let a storm blow, see that the run goes on, and judge it."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tests.chaos.checker import Evidence, Verdict, judge
from tests.chaos.cluster import Cluster, running_cluster
from tests.chaos.faults import Storm


@dataclass(frozen=True)
class Round:
    faults: Counter[tuple[str, str]]
    evidence: Evidence
    verdict: Verdict
    crashes: list[str]  # logs with a traceback, or in which a supervisor gave up
    admitted: list[str]  # logs of copies and of stray learners that were not refused
    versions_in_storm: int
    longest_pause_s: float  # between two versions

    @property
    def problems(self) -> list[str]:
        crashed = [f"a role crashed; see {log}" for log in self.crashes]
        admitted = [f"an intruder was not refused; see {log}" for log in self.admitted]
        return [*self.verdict.problems, *crashed, *admitted]


def crashes(cluster: Cluster) -> list[str]:
    logs = [host.log for host in cluster.links]
    return [str(log) for log in logs if re.search("Traceback|keeps failing", log.read_text())]


def play_round(
    folder: Path,
    seed: int,
    faults: int,
    gap_s: float,
    *,
    losses: bool,
    settings: Mapping[str, object],
    binary: str | None = None,
) -> Round:
    """Raises TimeoutError if the run makes no progress once the faults have stopped, or leaves a process."""
    with running_cluster(folder, settings, binary) as cluster:
        copies = settings.get("collector.vector") == "process"
        storm, began = Storm(cluster, seed, losses=losses, copies=copies), time.time()
        storm.blow(faults, gap_s)
        ended = time.time()
        admitted = storm.intruders.admitted()
        cluster.wait_for_progress()
        evidence = cluster.finish()
    times = [version.at_s for version in evidence.published]
    return Round(
        storm.dealt,
        evidence,
        judge(evidence),
        crashes=crashes(cluster),
        admitted=admitted,
        versions_in_storm=sum(began < at < ended for at in times),
        longest_pause_s=max(after - before for before, after in pairwise(times)),
    )
