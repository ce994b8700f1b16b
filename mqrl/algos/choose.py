"""Finds a run's trainer by name."""

from mqrl.acting.plan import Plan
from mqrl.algos.a3c import A3c
from mqrl.algos.allocator import keep_freed_memory, require_room
from mqrl.algos.ars import Ars
from mqrl.algos.ddpg import Ddpg
from mqrl.algos.dqn import Dqn
from mqrl.algos.gpu.device import choose_device
from mqrl.algos.impala import Impala
from mqrl.algos.off_policy import OffPolicyTrainer
from mqrl.algos.ppo import Ppo
from mqrl.algos.replay.ring import estimated_bytes
from mqrl.algos.sac import Sac
from mqrl.algos.trainer import Trainer
from mqrl.config.imports import load_object
from mqrl.config.replay import ReplaySettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

_ON_POLICY: dict[str, type[Trainer]] = {"ppo": Ppo, "impala": Impala, "a3c": A3c}
_OFF_POLICY: dict[str, type[OffPolicyTrainer]] = {
    "dqn": Dqn,
    "rainbow": Dqn,
    "ddpg": Ddpg,
    "td3": Ddpg,
    "sac": Sac,
}


def make_trainer(config: Config, spec: EnvSpec, shards: int = 1) -> Trainer | OffPolicyTrainer | Ars:
    """For one policy that learns by itself."""
    name, plan = config.algo.name, Plan.of(spec, config.network, config.algo)
    device = choose_device(config.learner.device)
    keep_freed_memory()
    if name == "ars":
        return Ars(plan, config, device)
    if isinstance(config.replay, ReplaySettings):
        shard = config.replay.model_copy(update={"replay_steps": config.replay.replay_steps // shards})
        require_room(estimated_bytes(plan, shard), config.replay.replay_steps)
        return _OFF_POLICY[name](plan, config.model_copy(update={"algo": shard}), device)
    trainer = _ON_POLICY.get(name) or load_object(name, config.import_dirs)
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)) or trainer.__abstractmethods__:
        raise BadInput(f"{name} must be a subclass of mqrl.Trainer with a `learn` method.")
    return trainer(plan, config, device)
