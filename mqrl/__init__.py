"""mqrl: distributed reinforcement learning as a message-queue pipeline.

This is the whole public API, and every module under it is private; see docs/compatibility.md.
Its names are imported on first use, so that `import mqrl` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mqrl.acting.off_policy_actor import OffPolicyActor as OffPolicyActor
    from mqrl.algorithms.interface import OffPolicyAlgorithm as OffPolicyAlgorithm
    from mqrl.api.evaluating import Report as Report
    from mqrl.api.evaluating import evaluate as evaluate
    from mqrl.api.handle import Result as Result
    from mqrl.api.handle import Run as Run
    from mqrl.api.handle import attach as attach
    from mqrl.api.policy import Policy as Policy
    from mqrl.api.policy import load as load
    from mqrl.api.training import serve as serve
    from mqrl.api.training import start as start
    from mqrl.api.training import train as train
    from mqrl.config.algo import AlgoSettings as AlgoSettings
    from mqrl.config.algo import ReplaySettings as ReplaySettings
    from mqrl.config.section import Settings as Settings
    from mqrl.errors import BadInput as BadInput
    from mqrl.errors import MqrlError as MqrlError
    from mqrl.gateway.client import Client as Client
    from mqrl.gateway.client import Episode as Episode
    from mqrl.gateway.client import Finished as Finished
    from mqrl.gateway.client import GatewayError as GatewayError
    from mqrl.nets.critics import BoundedPolicy as BoundedPolicy
    from mqrl.run.stored.increments import read_archive as read_archive
    from mqrl.training.batch import Batch as Batch
    from mqrl.training.off_policy import OffPolicyTrainer as OffPolicyTrainer
    from mqrl.training.off_policy import Transitions as Transitions
    from mqrl.training.on_policy import Trainer as Trainer
    from mqrl.training.returns import gae as gae

_HOMES = {
    "train": "api.training",
    "serve": "api.training",
    "start": "api.training",
    "attach": "api.handle",
    "Run": "api.handle",
    "Result": "api.handle",
    "evaluate": "api.evaluating",
    "Report": "api.evaluating",
    "load": "api.policy",
    "read_archive": "run.stored.increments",
    "Policy": "api.policy",
    "Trainer": "training.on_policy",
    "OffPolicyTrainer": "training.off_policy",
    "Transitions": "training.off_policy",
    "OffPolicyAlgorithm": "algorithms.interface",
    "OffPolicyActor": "acting.off_policy_actor",
    "BoundedPolicy": "nets.critics",
    "ReplaySettings": "config.algo",
    "Batch": "training.batch",
    "gae": "training.returns",
    "AlgoSettings": "config.algo",
    "Settings": "config.section",
    "Client": "gateway.client",
    "Episode": "gateway.client",
    "GatewayError": "gateway.client",
    "Finished": "gateway.client",
    "MqrlError": "errors",
    "BadInput": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mqrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mqrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
