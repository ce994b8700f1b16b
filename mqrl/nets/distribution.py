"""The policy's distribution over actions: independent categorical choices and Gaussian floats."""

import torch
from torch import Tensor, nn

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.wire.spaces import EnvSpec

# Far enough down for a probability of exactly 0, yet finite, so that 0 * log(0) and its gradient are 0.
ILLEGAL = -1e30


class Distribution(nn.Module):
    columns: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.logits, self.reals, self.choices = spec.logits, spec.reals, len(spec.choices)
        self.register_buffer("columns", torch.tensor(spec.choice_columns), persistent=False)

    def scores(self, out: Tensor, mask: Tensor | None) -> Tensor:
        """The network's output [..., logits + reals] -> each choice's logits [..., choices, widest]."""
        logits = out[..., : self.logits] if out.shape[-1] > self.logits else out
        if mask is not None:
            logits = logits.masked_fill(~mask, ILLEGAL)
        if self.choices == 1:
            return logits.unsqueeze(-2)
        return nn.functional.pad(logits, (0, 1), value=ILLEGAL)[..., self.columns]

    def forward(
        self, out: Tensor, log_std: Tensor, mask: Tensor | None, choice: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the entropy at each step."""
        terms = []
        if self.logits:
            # Options go first: torch's CPU kernels vectorise along the last axis, and this one is short.
            log_probs = self.scores(out, mask).movedim((-1, -2), (0, 1)).contiguous().log_softmax(0)
            chosen = log_probs.gather(0, choice.movedim(-1, 0).unsqueeze(0))
            terms.append((chosen.sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))))
        if self.reals:
            noise = (real - out[..., self.logits :]) * (-log_std).exp()
            log_width = (log_std + HALF_LOG_2PI).sum()
            logp = -0.5 * noise.square().sum(-1) - log_width
            terms.append((logp, (log_width + 0.5 * self.reals).expand_as(logp)))
        if len(terms) == 1:
            return terms[0]
        return terms[0][0] + terms[1][0], terms[0][1] + terms[1][1]
