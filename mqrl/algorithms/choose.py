"""Finds a run's trainer by name."""

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.a3c.trainer import A3cTrainer
from mqrl.algorithms.ars.trainer import ArsTrainer
from mqrl.algorithms.ddpg.trainer import DdpgTrainer
from mqrl.algorithms.dqn.trainer import DqnTrainer
from mqrl.algorithms.impala.trainer import ImpalaTrainer
from mqrl.algorithms.ppo.trainer import PpoTrainer
from mqrl.algorithms.sac.trainer import SacTrainer
from mqrl.config.algo import ReplaySettings
from mqrl.config.imports import load_object
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.training.gpu.device import choose_device
from mqrl.training.host import keep_freed_memory, require_room
from mqrl.training.off_policy import OffPolicyTrainer
from mqrl.training.on_policy import Trainer
from mqrl.training.replay.buffer import estimated_bytes
from mqrl.wire.spaces import EnvSpec

_ON_POLICY: dict[str, type[Trainer]] = {"ppo": PpoTrainer, "impala": ImpalaTrainer, "a3c": A3cTrainer}
_OFF_POLICY: dict[str, type[OffPolicyTrainer]] = {
    "dqn": DqnTrainer,
    "rainbow": DqnTrainer,
    "ddpg": DdpgTrainer,
    "td3": DdpgTrainer,
    "sac": SacTrainer,
}


def make_trainer(config: Config, spec: EnvSpec, shards: int = 1) -> Trainer | OffPolicyTrainer | ArsTrainer:
    """For one policy that learns by itself."""
    name, net_spec = config.algo.name, NetworkSpec.of(spec, config.network, config.algo)
    device = choose_device(config.learner.device)
    keep_freed_memory()
    if name == "ars":
        return ArsTrainer(net_spec, config, device)
    if isinstance(config.replay, ReplaySettings):
        shard = config.replay.model_copy(update={"replay_steps": config.replay.replay_steps // shards})
        require_room(estimated_bytes(net_spec, shard), config.replay.replay_steps)
        return _OFF_POLICY[name](net_spec, config.model_copy(update={"algo": shard}), device)
    trainer = _ON_POLICY.get(name) or load_object(name, config.import_dirs)
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)) or trainer.__abstractmethods__:
        raise BadInput(f"{name} must be a subclass of mqrl.Trainer with a `learn` method.")
    return trainer(net_spec, config, device)
