"""Algorithms from the user's own files.

A file may name a trainer alone. Collectors then act as the record says, and only the learner imports the
file. Or it names an `Algorithm`, which every process that acts must import.
"""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ConfigDict

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.interface import Algorithm, OffPolicyAlgorithm
from mqrl.config.algo import AlgoSettings, LearningSettings, ReplaySettings
from mqrl.config.imports import load_object
from mqrl.config.sections import PluginSettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput

if TYPE_CHECKING:
    from mqrl.nets.network import ActingNetwork


class _UnopenedSettings(AlgoSettings):
    model_config = ConfigDict(extra="allow")


class _UnopenedReplaySettings(ReplaySettings):
    model_config = ConfigDict(extra="allow")


def unopened_settings(plugin: dict[str, bool] | None) -> type[LearningSettings]:
    """Returns the class that reads a user's stored `[algo]` table, with no need for the user's file."""
    return _UnopenedReplaySettings if plugin and plugin["replay"] else _UnopenedSettings


def open_plugin(name: str, import_dirs: list[str]) -> tuple[type[LearningSettings], PluginSettings | None]:
    """Imports the user's file. Returns its settings, and what the record must say of it for other roles."""
    found = load_object(name, import_dirs)
    acts = isinstance(found, type) and issubclass(found, Algorithm)
    replay = issubclass(found, OffPolicyAlgorithm) if acts else _is_off_policy_trainer(found)
    settings, parent = getattr(found, "Settings", None), ReplaySettings if replay else AlgoSettings
    if not (isinstance(settings, type) and issubclass(settings, parent)):
        raise BadInput(
            f"{name} is not an algorithm. Subclass mqrl.Trainer, and mqrl.AlgoSettings as Settings; or "
            "mqrl.OffPolicyTrainer or mqrl.OffPolicyAlgorithm, and mqrl.ReplaySettings as Settings."
        )
    return settings, PluginSettings(replay=replay, acts=acts) if replay or acts else None


def users_algorithm(config: Config) -> Algorithm:
    if not (config.plugin and config.plugin.acts):
        return (_OffPolicyTrainerAlone if config.replay else _TrainerAlone)(config)
    found: type[Algorithm] = load_object(config.algo.name, config.import_dirs)
    return found(config.model_copy(update={"algo": found.Settings.model_validate(config.algo.model_dump())}))


def check_greedy(actor: Any, network: "ActingNetwork") -> None:
    """Refuses a user's network if its `greedy`, which an export runs, is not what the user's actor does."""
    import torch

    rng, spec = np.random.default_rng(0), actor.net_spec.env
    out = rng.standard_normal((64, actor.net_spec.outputs), np.float32)
    mask = rng.random((len(out), spec.logits)) < 0.7 if spec.mask_in else None
    mask = None if mask is None else mask | ~mask.any(axis=1, keepdims=True)
    try:
        theirs: Any = network.greedy(torch.from_numpy(out), None if mask is None else torch.from_numpy(mask))
        pairs = zip(actor.choose(out, mask, True), theirs, strict=True)
        same = all(own is None or np.allclose(np.ravel(own), np.ravel(t), atol=1e-4) for own, t in pairs)
    except (RuntimeError, ValueError):  # the head is not laid out as `greedy` takes it to be
        same = False
    if not same:
        raise BadInput(
            f"{actor.settings.name} cannot be exported, as its network would not act as its actor does. "
            "Give the network a `greedy` method that does in torch what a deterministic `choose` does."
        )


class _TrainerAlone(Algorithm):
    def trainer_class(self) -> Any:
        from mqrl.training.on_policy import Trainer

        return _opened_trainer(self.config, Trainer)


class _OffPolicyTrainerAlone(OffPolicyAlgorithm):
    def trainer_class(self) -> Any:
        from mqrl.nets.critics import BoundedPolicy
        from mqrl.training.off_policy import OffPolicyTrainer

        trainer = _opened_trainer(self.config, OffPolicyTrainer)
        if any(getattr(trainer.Network, n) is not getattr(BoundedPolicy, n) for n in ("forward", "greedy")):
            raise BadInput(
                f"The network of {self.name} acts in a way of its own, which collectors would not know of. "
                "Name a subclass of mqrl.OffPolicyAlgorithm in place of the trainer."
            )
        return trainer

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.critics import BoundedPolicy

        return BoundedPolicy(net_spec)


def _is_off_policy_trainer(found: Any) -> bool:
    from mqrl.training.off_policy import OffPolicyTrainer

    return isinstance(found, type) and issubclass(found, OffPolicyTrainer)


def _opened_trainer(config: Config, parent: type) -> Any:
    trainer = load_object(name := config.algo.name, config.import_dirs)
    if not (isinstance(trainer, type) and issubclass(trainer, parent)) or inspect.isabstract(trainer):
        raise BadInput(f"{name} must be a subclass of mqrl.{parent.__name__} with a `learn` method.")
    return trainer
