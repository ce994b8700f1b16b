"""An algorithm of your own: advantage actor-critic (Mnih et al. 2016), with one gradient step a batch.

mqrl train CartPole-v1 --algo examples/a2c.py:A2c --set algo.entropy=0.001
"""

from typing import ClassVar

from pydantic import Field
from torch import Tensor

import mqrl


class A2c(mqrl.Trainer):
    class Settings(mqrl.AlgoSettings):
        decay: float = Field(0.9, ge=0, le=1, description="GAE's lambda.")
        entropy: float = Field(0.003, ge=0, description="The entropy bonus.")

        # Nothing below corrects for lag, so ask for fresh data.
        defaults: ClassVar[dict[str, dict[str, int]]] = {"staleness": {"max_lag": 1}}

    def learn(self, batch: mqrl.Batch) -> dict[str, Tensor]:
        s, now = self.settings, self.evaluate(batch)
        value = now.value.detach()
        advantage = mqrl.gae(
            batch.reward, batch.discount(s.gamma), batch.continues, value, now.next_value, s.decay
        )
        policy_loss = batch.mean(-now.logp * batch.standardize(advantage))
        value_loss = batch.mean(self.value_loss(now.value, value + advantage))
        entropy = batch.mean(now.entropy)
        self.descend(policy_loss + 0.5 * value_loss - s.entropy * entropy)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
