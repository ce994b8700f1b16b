"""Algorithms from the user's own files.

A file may name a trainer alone. Collectors then act as the record says, and only the learner imports the
file. Or it names an `Algorithm`, which every process that acts must import.
"""

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ConfigDict

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.interface import Algorithm, OffPolicyAlgorithm
from mqrl.config.algo import AlgoSettings, LearningSettings, ReplaySettings
from mqrl.config.imports import load_object
from mqrl.config.sections import PluginSettings
from mqrl.config.settings import Config
from mqrl.config.validation import validate
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping

if TYPE_CHECKING:
    from mqrl.nets.network import ActingNetwork


class _StoredSettings(AlgoSettings):
    model_config = ConfigDict(extra="allow")


class _StoredReplaySettings(ReplaySettings):
    model_config = ConfigDict(extra="allow")


def settings_without_the_file(plugin: dict[str, bool] | None) -> type[LearningSettings]:
    """Returns the class that reads a user's stored `[algo]` table, with no need for the user's file."""
    return _StoredReplaySettings if plugin and plugin["replay"] else _StoredSettings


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
    try:
        settings = validate(found.Settings, config.algo.model_dump(), "algo.")
    except BadInput as error:
        raise BadInput(f"The run's settings do not fit {config.algo.name} as it is now. {error}") from None
    return found(config.model_copy(update={"algo": settings}))


def check_trainer(algorithm: Algorithm, policies: PolicyMapping) -> None:
    """Refuses a user's off-policy trainer for what can be told before a run is recorded."""
    from mqrl.training.off_policy import OffPolicyTrainer

    trainer = _require_trainer(algorithm.trainer_class(), algorithm.name, OffPolicyTrainer)
    for entry in {entry.shape: entry for entry in policies.values()}.values():
        trainer.check_spaces(entry.spec)
        if entry.net_spec.own_network:
            continue
        settings = trainer.Settings.model_validate(entry.config.algo.model_dump())
        own, plain = (
            trainer.Network(replace(entry.net_spec, algo=settings)),
            algorithm.make_network(entry.net_spec),
        )
        overrides = any(
            getattr(type(own), n) is not getattr(type(plain), n) for n in ("forward", "features", "greedy")
        )
        if overrides or any(
            repr(own.get_submodule(name)) != repr(part) for name, part in plain.named_children()
        ):
            raise BadInput(
                f"The network of {algorithm.name} acts in a way of its own, which collectors would not "
                "know of. Name a subclass of mqrl.OffPolicyAlgorithm in place of the trainer."
            )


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
    """Stands for a `mqrl.Trainer` that the config names by itself."""

    def trainer_class(self) -> Any:
        from mqrl.training.on_policy import Trainer

        return _require_trainer(load_object(self.name, self.config.import_dirs), self.name, Trainer)


class _OffPolicyTrainerAlone(OffPolicyAlgorithm):
    """Stands for a `mqrl.OffPolicyTrainer` that the config names by itself."""

    def trainer_class(self) -> Any:
        return load_object(self.name, self.config.import_dirs)

    def fixed_keys(self) -> tuple[str, ...]:
        return (*super().fixed_keys(), *self.trainer_class().network_settings)

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.critics import BoundedPolicy

        return BoundedPolicy(net_spec)


def _is_off_policy_trainer(found: Any) -> bool:
    from mqrl.training.off_policy import OffPolicyTrainer

    return isinstance(found, type) and issubclass(found, OffPolicyTrainer)


def _require_trainer(trainer: Any, name: str, parent: type) -> Any:
    if not (isinstance(trainer, type) and issubclass(trainer, parent)) or inspect.isabstract(trainer):
        raise BadInput(
            f"The trainer of {name} must be a subclass of mqrl.{parent.__name__} with a `learn` method."
        )
    return trainer
