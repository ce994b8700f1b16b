"""Adam, RMSProp or SGD with gradient clipping. A step whose gradient is not finite is skipped.

Nothing here waits for the device. It builds no `torch.optim.Optimizer`, which imports the compiler and so
adds about a second to a start of two. Adam calls torch's private fused kernel: the public function
`torch.optim.adam.adam` gives the same weights, but its 0.05 ms a call make a gradient step of a small
off-policy actor-critic about 5% slower.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.sgd import sgd

from mqrl.training.gpu.transfer import upload
from mqrl.training.process_group import ALONE, ProcessGroup

Rate = float | Tensor  # a tensor where a CUDA graph must follow a schedule


class Optimizer:
    """Steps named parameters. `lr_ratio` gives each name its multiple of the learning rate."""

    def __init__(
        self,
        parameters: Iterable[tuple[str, Tensor]],
        max_grad_norm: float,
        lr_ratio: Callable[[str], float] = lambda name: 1.0,
        kind: str = "adam",
        momentum: float = 0.9,
    ) -> None:
        self._kind, self._momentum = kind, momentum
        self.adam_momentum = 0.9
        named = {name: tensor for name, tensor in parameters if tensor.requires_grad and tensor.numel()}
        self._names, self._parameters = list(named), list(named.values())
        self.configure(max_grad_norm, lr_ratio)
        self._first = [torch.zeros_like(tensor) for tensor in self._parameters]
        self._second = [torch.zeros_like(tensor) for tensor in self._parameters]
        self._counts = self._parameters[0].new_zeros(len(self._parameters))
        self._steps = self._counts.unbind()  # views, so that one addition counts a step for all
        self.skipped = self._parameters[0].new_zeros(())
        self.grad_norm = self._parameters[0].new_zeros(())
        self.join(ALONE)

    def join(self, ranks: ProcessGroup) -> None:
        """Averages gradients over these ranks from now on."""
        self.gradients = ranks.gradients(self._parameters)

    def configure(self, max_grad_norm: float, lr_ratio: Callable[[str], float] = lambda name: 1.0) -> None:
        """Changes the settings, and keeps the moments."""
        self._max_grad_norm = max_grad_norm
        self._groups: dict[float, list[int]] = {}
        for n, name in enumerate(self._names):
            self._groups.setdefault(lr_ratio(name), []).append(n)

    def step(self, loss: Tensor, lr: Rate) -> None:
        """Makes one clipped step down the gradient of `loss`."""
        self.apply(self.gradients(loss), lr)

    def flat_gradient(self, loss: Tensor) -> Tensor:
        """Returns the gradient of `loss` as one vector, for another process's `apply_flat`."""
        return torch.cat([grad.flatten() for grad in self.gradients(loss)])

    def apply_flat(self, gradient: np.ndarray, lr: Rate) -> None:
        """Makes one clipped step with a vector that `flat_gradient` returned."""
        (flat,) = upload([gradient], self.skipped.device)
        parts = flat.float().split([tensor.numel() for tensor in self._parameters])
        self.apply([part.view(t.shape) for part, t in zip(parts, self._parameters, strict=True)], lr)

    @torch.no_grad()
    def apply(self, found: Sequence[Tensor], lr: Rate) -> None:
        """Makes one clipped step with what `gradients` returned for a loss."""
        # A fused kernel walks a gradient and its parameter in step, so they must be laid out alike.
        grads = [
            grad if grad.stride() == tensor.stride() else torch.empty_like(tensor).copy_(grad)
            for grad, tensor in zip(found, self._parameters, strict=True)
        ]
        torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)), out=self.grad_norm)
        finite = self.grad_norm < math.inf  # and so not NaN
        skip = (~finite).float()
        self.skipped += skip
        self._counts += finite
        shrink = (self.grad_norm / self._max_grad_norm).clamp_(min=1.0)
        everything = (self._parameters, grads, self._first, self._second, self._steps)
        for ratio, members in self._groups.items():
            parameters, own, first, second, steps = ([group[n] for n in members] for group in everything)
            rate: Any = lr if ratio == 1 else lr * ratio
            if self._kind == "adam":
                torch._fused_adam_(
                    parameters, own, first, second, [], steps, lr=rate, grad_scale=shrink, found_inf=skip,
                    beta1=self.adam_momentum, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False,
                    maximize=False,
                )  # fmt: skip
            elif self._kind == "sgd":
                sgd(
                    parameters, own, list(first), fused=True, lr=rate, grad_scale=shrink, found_inf=skip,
                    momentum=self._momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False,
                )  # fmt: skip
            else:  # torch has no RMSProp that can skip a step without asking the host
                for tensor, grad, square in zip(parameters, own, second, strict=True):
                    clipped = (grad / shrink).where(finite, 0.0)
                    square.lerp_(clipped.square(), 0.01 * finite)
                    tensor.sub_(rate * clipped / (square.sqrt() + 1e-5))

    def state(self, prefix: str = "optimizer.") -> dict[str, Tensor]:
        """Returns the live tensors, by their names in a checkpoint."""
        groups = {"first": self._first, "second": self._second, "steps": self._steps}
        tensors = {
            f"{prefix}{kind}.{name}": t
            for kind, group in groups.items()
            for name, t in zip(self._names, group, strict=True)
        }
        return {**tensors, f"{prefix}skipped": self.skipped}
