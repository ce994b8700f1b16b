"""A deterministic policy gradient: an off-policy trainer with a critic of its own.

mqrl train Pendulum-v1 --algo examples/dpg.py:Dpg --target-return -200
"""

import torch
from pydantic import Field
from torch import Tensor, nn

import mqrl


class Dpg(mqrl.OffPolicyTrainer):
    class Settings(mqrl.ReplaySettings):
        noise: float = Field(0.2, ge=0, description="The deviation of the noise on actions.")

    class Network(mqrl.BoundedPolicy):
        def add_heads(self) -> None:
            head = nn.Sequential(nn.Linear(self.width + self.action_size, 128), nn.ReLU(), nn.Linear(128, 1))
            self.critic = nn.ModuleDict({"encoder": self.new_encoder(), "head": head})

        def act(self, obs: list[Tensor]) -> Tensor:
            return self.policy(self.features(obs)).tanh()

        def q(self, obs: list[Tensor], action: Tensor) -> Tensor:
            return self.critic.head(torch.cat([self.features(obs, self.critic.encoder), action], dim=1))[:, 0]

    @staticmethod
    def check_spaces(spec) -> None:
        if len(spec.discrete_sizes):
            raise mqrl.BadInput("Dpg needs Box actions.")

    def exploration(self) -> dict[str, float]:
        return super().exploration() | {"noise_scale": self.settings.noise}

    def learn(self, batch: mqrl.Transitions) -> dict[str, Tensor]:
        net, target = self.network, self.target
        with torch.no_grad():
            wanted = batch.reward + batch.discount * target.q(batch.next_obs, target.act(batch.next_obs))
        error = net.q(batch.obs, batch.continuous) - wanted
        self.descend(value_loss := self.value_loss(error, batch.weight), critic=True)
        self.descend(policy_loss := -net.q(batch.obs, net.act(batch.obs)).mean())
        return {"error": error, "value_loss": value_loss, "policy_loss": policy_loss}
