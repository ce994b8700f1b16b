"""Finds a run's trainer by name, and the device for it."""

import torch

from mqrl.acting.plan import Plan
from mqrl.algos.allocator import keep_freed_memory
from mqrl.algos.trainer import Trainer
from mqrl.config.imports import load_object
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

_BUILT_IN = {"ppo": "mqrl.algos.ppo:Ppo", "impala": "mqrl.algos.impala:Impala"}


def make_trainer(config: Config, spec: EnvSpec) -> Trainer:
    name = config.algo.name
    trainer = load_object(_BUILT_IN.get(name, name), config.import_dirs)
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)) or trainer.__abstractmethods__:
        raise BadInput(f"{name} must be a subclass of mqrl.Trainer with a `learn` method.")
    keep_freed_memory()
    return trainer(Plan.of(spec, config.network), config, choose_device(config.learner.device))


def choose_device(setting: str) -> torch.device:
    if setting != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        cause = (
            "sees no GPU; check the driver with nvidia-smi"
            if torch.version.cuda
            else "was built without CUDA; install a CUDA build"
        )
        raise BadInput(
            f"learner.device is cuda, but torch {torch.__version__} {cause}, or set learner.device=auto."
        )
    return torch.device("cpu")
