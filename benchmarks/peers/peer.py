"""The peers, and the workloads as their processes."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.peers.environment import offline_python, private_home
from benchmarks.processes import running
from benchmarks.workloads import Run


@dataclass(frozen=True)
class Peer:
    name: str
    folder: str
    """Of its virtual environment. Its script has the same name, with `_train.py`."""
    requirements: tuple[str, ...]

    def w1(self, seed: int) -> Run:
        return self._throughput("w1", seed, workloads.W1_WARM_S, workloads.W1_MEASURE_S)

    def w2(self, seed: int) -> Run:
        return self._solve("w2", seed, workloads.W2_TARGET_RETURN, workloads.W2_LIMIT_S)

    def w3(self, seed: int) -> Run:
        return self._solve("w3", seed, workloads.W3_TARGET_RETURN, workloads.W3_LIMIT_S)

    def w4(self, seed: int) -> Run:
        return self._throughput("w4", seed, workloads.W4_WARM_S, workloads.W4_MEASURE_S)

    def w5(self, seed: int) -> Run:
        return self._throughput("w5", seed, workloads.W5_WARM_S, workloads.W5_MEASURE_S)

    def w6(self, seed: int, env_id: str, target_return: float, limit_s: float) -> Run:
        return self._solve("w6", seed, target_return, limit_s, f"--env={env_id}")

    def w7(self, seed: int, copies: int) -> Run:
        return self._throughput("w7", seed, 0, workloads.W7_MEASURE_S, f"--copies={copies}")

    def first_update(self, seed: int) -> Run:
        report, seconds, _ = self._run(
            ["first-update", f"--seed={seed}"], poll_s=workloads.FIRST_UPDATE_POLL_S
        )
        return Run(seed, report["steps"], seconds)

    def versions(self) -> dict[str, str]:
        """Also installs the peer, and fills the page cache so that its first timed run is not cold."""
        return self._run(["versions"])[0]

    @functools.cached_property
    def _script(self) -> list[str]:
        script = Path(__file__).with_name(f"{self.folder}_train.py".replace("-", "_"))
        return [*offline_python(self.folder, self.requirements), str(script)]

    def _throughput(self, job: str, seed: int, warm_s: float, measure_s: float, *more: str) -> Run:
        arguments = [job, f"--seed={seed}", f"--warm-seconds={warm_s}", f"--seconds={measure_s}", *more]
        report, _, peak_pss_mb = self._run(arguments, warm_s + measure_s, watch_memory=True)
        return Run(seed, report["steps"], report["seconds"], peak_pss_mb=peak_pss_mb)

    def _solve(self, job: str, seed: int, target_return: float, limit_s: float, *more: str) -> Run:
        arguments = [job, f"--seed={seed}", f"--target-return={target_return}", f"--seconds={limit_s}"]
        report, seconds, _ = self._run([*arguments, *more], limit_s * 1.5)
        return Run(seed, report["steps"], seconds - report["untimed_s"], solved=report["solved"])

    def _run(
        self, arguments: list[str], limit_s: float = 0, *, watch_memory: bool = False, poll_s: float = 0.05
    ) -> tuple[dict[str, Any], float, float | None]:
        """Its report, the seconds until that came, and its peak summed PSS. Its exit is not timed."""
        # `unshare` ignores a request to stop, so there is no use in waiting for one to work.
        with private_home() as env, running([*self._script, *arguments], env, grace_s=0.5) as tree:
            if watch_memory:
                tree.watch_memory()
            report = tree.wait_for(tree.printed, "its report", limit_s + workloads.OVERRUN_S, poll_s)
            return report, tree.seconds, tree.peak_pss_mb


SIMULATORS = ("ale-py==0.12.1", "mujoco==4.2.0", "imageio")
SB3 = Peer("Stable-Baselines3", "sb3", ("stable-baselines3==2.9.2", "gymnasium==1.4.0", *SIMULATORS))
SAMPLE_FACTORY = Peer("Sample Factory", "sample-factory", ("sample-factory==2.1.1", *SIMULATORS))
RLLIB = Peer("RLlib", "rllib", ("ray[rllib]==2.60.0",))
SBX = Peer("SBX", "sbx", ("sbx-rl==0.28.0", "gymnasium[mujoco]"))
PEERS = (SB3, SAMPLE_FACTORY, RLLIB, SBX)
