"""Prints a hash of the weights that a short lockstep run of each algorithm ends with.

    python -m benchmarks.weight_hashes [CHECKOUT] [--only NAME...]

A change that should leave learning as it is must leave these as they are. They depend on the processor, so
compare two checkouts on one machine. CHECKOUT needs a `.venv` of its own. Self-play has no lockstep.
"""

import argparse
import hashlib
import subprocess
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

_LOCKSTEP = ["staleness.lockstep=true", "collector.count=1", "collector.envs=4", "collector.segment_steps=32"]
_REPLAY = [*_LOCKSTEP, "algo.warmup_steps=256", "algo.samples_per_step=8"]
_SPREAD = "mpe2.simple_spread_v4:parallel_env"
RUNS = {
    "ppo": ("CartPole-v1", "ppo", _LOCKSTEP),
    "ppo-gru": ("Pendulum-v1", "ppo", [*_LOCKSTEP, "network.memory=gru"]),
    "ppo-agents": (_SPREAD, "ppo", _LOCKSTEP),
    "impala": ("CartPole-v1", "impala", _LOCKSTEP),
    "a3c": ("CartPole-v1", "a3c", _LOCKSTEP),
    "ars": ("CartPole-v1", "ars", ["collector.count=1"]),
    "dqn": ("CartPole-v1", "dqn", _REPLAY),
    "dqn-agents": (_SPREAD, "dqn", _REPLAY),
    "rainbow": ("CartPole-v1", "rainbow", _REPLAY),
    "ddpg": ("Pendulum-v1", "ddpg", _REPLAY),
    "td3": ("Pendulum-v1", "td3", _REPLAY),
    "sac": ("Pendulum-v1", "sac", _REPLAY),
    "maddpg": (_SPREAD, "maddpg", _REPLAY),
}


def last_weights_hash(checkout: Path, target: str, algo: str, settings: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            checkout / ".venv/bin/mqrl",
            "train",
            target,
            "--algo",
            algo,
            "--steps",
            "2000",
            "--run",
            "r",
        ]
        command += [f"--set={setting}" for setting in [*settings, "eval.enabled=false", "learner.device=cpu"]]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        tensors = {}
        for part in ("acting", "rest"):
            tensors |= load_file(max(Path(folder, "runs/r/versions").glob(f"*.{part}.*")))
    data = b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    return hashlib.sha256(data).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, nargs="?", default=Path(__file__).parents[1])
    parser.add_argument("--only", nargs="+", default=list(RUNS), choices=list(RUNS))
    asked = parser.parse_args()
    for name in asked.only:
        print(f"{name:12}{last_weights_hash(asked.checkout.resolve(), *RUNS[name])}", flush=True)


if __name__ == "__main__":
    main()
