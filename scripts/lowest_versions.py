"""Installs the lowest version of every dependency that pyproject.toml allows, and then uses mqrl with them.

    make servers && .venv/bin/python -m scripts.lowest_versions [FOLDER]

It trains, evaluates and exports, on a directory and on S3, and trains once with each extra. Run it on the
oldest Python that mqrl supports, since old releases have no wheels for a new one. The environment is made in
FOLDER and kept for the next time, or else in a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.servers import Minio, RedisServer

ROOT = Path(__file__).resolve().parents[1]

# For each extra, a run that needs it. The run of `video` is evaluated with a recording.
TARGETS = {
    "atari": ["ALE/Pong-v5", "--set", "collector.envs=2"],
    "box2d": ["LunarLander-v3"],
    "games": ["OpenSpiel/tic_tac_toe", "--algo", "alphazero"],
    "minatar": ["MinAtar/Breakout-v1"],
    "mlflow": ["CartPole-v1", "--set", "track.mlflow.experiment=lowest"],
    "mujoco": ["HalfCheetah-v5", "--algo", "sac"],
    "multiagent": ["mpe2.simple_spread_v4:parallel_env"],
    "optuna": ["CartPole-v1"],
    "video": ["Pendulum-v1"],
    "wandb": ["CartPole-v1", "--set", "track.wandb.project=lowest", "--set", "track.wandb.mode=offline"],
}
BRIEF = ["--steps", "2000", "--set", "eval.enabled=false", "--set", "eval.max_episode_steps=100"]


def lowest_pins() -> list[str]:
    """Returns each requirement of the package and of its extras but three, pinned to its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Minari needs a newer NumPy than the lowest. EnvPool's bound is its last release for Python 3.11.
    left_out = ("dev", "envpool", "minari")
    extras = {name: needs for name, needs in project["optional-dependencies"].items() if name not in left_out}
    if untried := extras.keys() - TARGETS.keys():
        sys.exit(f"Add a target for the extras {', '.join(sorted(untried))} to TARGETS in {__file__}.")
    needs = [*project["dependencies"], *(need for group in extras.values() for need in group)]
    pins = sorted({need.replace(">=", "==", 1) for need in needs})
    bounded = {need.name for need in map(Requirement, pins) if need.specifier}
    if unbounded := {need.name for need in map(Requirement, pins)} - bounded:
        sys.exit(f"Give {', '.join(sorted(unbounded))} a lower bound in pyproject.toml.")
    return pins


def install(folder: Path, pins: list[str]) -> None:
    venv.create(folder, with_pip=True, symlinks=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # Alone and first, so that no other package's range chooses a different build of several gigabytes.
    subprocess.run([*pip, *(pin for pin in pins if Requirement(pin).name == "torch")], check=True)
    subprocess.run([*pip, "--only-binary", ":all:", *pins, "--editable", ROOT], check=True)


def use(folder: Path, scratch: Path) -> None:
    # With no server on PATH, a run that is given no Redis uses fakeredis.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MQRL_", "AWS_"))}
    env |= {"PATH": str(folder / "bin"), "PYTHONPATH": "", "SDL_VIDEODRIVER": "dummy"}

    def mqrl(*words: str) -> str:
        print("mqrl", *words, flush=True)
        command = [folder / "bin/mqrl", *words]
        return subprocess.run(
            command, cwd=scratch, env=env, check=True, stdout=subprocess.PIPE
        ).stdout.decode()

    def learn_cartpole() -> None:
        # The exit status is 0 only if the target is reached.
        mqrl("train", "CartPole-v1", "--run", "pole", "--target-return", "100", "--steps", "1000000")
        if (mean := json.loads(mqrl("eval", "--run", "pole", "--json"))["mean"]) < 50:
            sys.exit(f"The trained policy scores only {mean}.")
        mqrl("export", "pole.onnx", "--run", "pole")
        mqrl("plot", "pole.png", "--run", "pole")
        mqrl("status", "--run", "pole")

    learn_cartpole()
    with RedisServer(scratch) as redis, Minio(scratch) as s3:
        env |= {**s3.env(), "MQRL_REDIS": redis.url, "MQRL_STORE": f"s3://{s3.bucket()}/runs"}
        learn_cartpole()
        for extra, target in TARGETS.items():
            mqrl("train", *target, "--run", extra, *BRIEF)
            if extra in ("mlflow", "wandb"):  # training only warns of a tracker that fails
                mqrl("track", "--run", extra)
            if extra == "optuna":
                (scratch / "rates.toml").write_text(f'env.target = "{target[0]}"\nsweep.trials = 6\n')
                mqrl("sweep", "rates.toml", *BRIEF)
            video = ["--video", "video.mp4"] if extra == "video" else []
            mqrl("eval", "--run", extra, "--episodes", "2", *video)
            mqrl("export", f"{extra}.onnx", "--run", extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    given, pins = parser.parse_args().folder, lowest_pins()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given or Path(scratch, "venv")).absolute()
        try:
            install(folder, pins)
            use(folder, Path(scratch))
        except subprocess.CalledProcessError as error:
            sys.exit(f"That ended with status {error.returncode}. Raise the bound that is to blame.")
    print(f"mqrl works on Python {sys.version.split()[0]} with:", *pins, sep="\n  ")


if __name__ == "__main__":
    main()
