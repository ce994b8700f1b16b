"""Advantages and value targets, as pure functions. An argument named for a time step is [T, B].

`value_next` is the value of the observation that a step led to, even if the episode ended there.
`discount_t` is 0 after a termination and gamma elsewhere; `continues_t` is false after any episode's end.
So a truncated step bootstraps, and nothing flows back across a reset.
"""

import numpy as np
import torch
from torch import Tensor


def gae(
    reward_t: Tensor,
    discount_t: Tensor,
    continues_t: Tensor,
    value_t: Tensor,
    value_next: Tensor,
    decay: float,
) -> Tensor:
    """Returns the advantages of Schulman et al. 2016, "High-dimensional continuous control using GAE"."""
    _check_shapes(reward_t, discount_t, continues_t, value_t, value_next)
    error_t = reward_t + discount_t * value_next - value_t
    return discounted_sum(error_t, decay * discount_t * continues_t)


def vtrace(
    reward_t: Tensor,
    discount_t: Tensor,
    continues_t: Tensor,
    value_t: Tensor,
    value_next: Tensor,
    ratio_t: Tensor,
    *,
    decay: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the value targets and the policy-gradient advantages of Espeholt et al. 2018, "IMPALA".

    `ratio_t` is the probability of each action now, over its probability when it was taken. `decay` is the
    paper's lambda; it also fades the later errors in the advantages, so that on-policy they equal GAE's.
    """
    _check_shapes(reward_t, discount_t, continues_t, value_t, value_next, ratio_t)
    rho_t = ratio_t.clamp(max=max_rho)
    flow_t = decay * discount_t * continues_t
    error_t = reward_t + discount_t * value_next - value_t
    correction_t = discounted_sum(rho_t * error_t, flow_t * ratio_t.clamp(max=max_c))
    correction_next = torch.cat([correction_t[1:], torch.zeros_like(correction_t[:1])])
    return value_t + correction_t, rho_t * (error_t + flow_t * correction_next)


def discounted_sum(x_t: Tensor, factor_t: Tensor) -> Tensor:
    """Returns y[t] = x[t] + factor[t] * y[t + 1], in log2(T) passes that each double the steps summed."""
    total, factor, reach = x_t.clone(), factor_t, 1
    while reach < len(total):
        total[:-reach] += factor[: len(total) - reach] * total[reach:]
        factor = factor[:-reach] * factor[reach:]
        reach *= 2
    return total


def _check_shapes(*arrays: Tensor) -> None:
    if arrays[0].ndim != 2 or any(array.shape != arrays[0].shape for array in arrays):
        raise ValueError(f"expected equal [T, B] shapes, not {[tuple(array.shape) for array in arrays]}")


def project(values: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Returns the probabilities [N, atoms] on an even `support` [atoms], of distributions over `values`.

    Each value's probability is shared between its two neighbours, as in Bellemare et al. 2017, "A
    distributional perspective on reinforcement learning".
    """
    last = len(support) - 1
    place = ((values - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = place.floor().clamp(max=last - 1)
    upper_share = probabilities * (place - below)
    projected = torch.zeros_like(probabilities).scatter_add_(1, below.long(), probabilities - upper_share)
    return projected.scatter_add_(1, below.long() + 1, upper_share)


def widened(old: np.ndarray, new: np.ndarray, atoms: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns how logits keep their distribution when its support grows from the `old` [low, high] to `new`.

    New logits are `blend` [new atoms, old atoms] times the old ones, less `penalty` [atoms]. That makes the
    returns beyond the old support unlikely, but leaves them within reach.
    """
    places = (np.linspace(new[0], new[1], atoms) - old[0]) / (old[1] - old[0]) * (atoms - 1)
    inside = places.clip(0, atoms - 1)
    blend = (1 - np.abs(inside[:, None] - np.arange(atoms))).clip(0)
    penalty = np.minimum(4 * np.rint(np.abs(places - inside) / (places[1] - places[0])), 12)
    return blend.astype(np.float32), penalty.astype(np.float32)
