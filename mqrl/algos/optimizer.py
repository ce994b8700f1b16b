"""Fused Adam, RMSProp or SGD with gradient clipping. A step whose gradient is not finite is skipped.

It calls torch's functions: building a `torch.optim.Optimizer` imports the compiler, which takes as
long again as importing torch.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from mqrl.algos.team import ALONE, Team
from mqrl.wire.tensors import Tensors


class Optimizer:
    def __init__(
        self,
        parameters: Iterable[tuple[str, Tensor]],
        max_grad_norm: float,
        lr_ratio: Callable[[str], float] = lambda name: 1.0,
        kind: str = "adam",
        momentum: float = 0.9,
    ) -> None:
        self._kind, self._momentum = kind, momentum
        named = {name: tensor for name, tensor in parameters if tensor.requires_grad and tensor.numel()}
        self._names, self._parameters = list(named), list(named.values())
        self.configure(max_grad_norm, lr_ratio)
        self._first = [torch.zeros_like(tensor) for tensor in self._parameters]
        self._second = [torch.zeros_like(tensor) for tensor in self._parameters]
        self._steps = [tensor.new_zeros(()) for tensor in self._parameters]
        self.skipped = self._parameters[0].new_zeros(())
        self.grad_norm = self._parameters[0].new_zeros(())
        self.join(ALONE)

    def join(self, team: Team) -> None:
        self._gradients = team.gradients(self._parameters)

    def configure(self, max_grad_norm: float, lr_ratio: Callable[[str], float] = lambda name: 1.0) -> None:
        self._max_grad_norm = max_grad_norm
        self._groups: dict[float, list[int]] = {}
        for n, name in enumerate(self._names):
            self._groups.setdefault(lr_ratio(name), []).append(n)

    def step(self, loss: Tensor, lr: float) -> None:
        """With Adam, nothing here waits for the device."""
        self._apply(self._gradients(loss), lr)

    def flat_gradient(self, loss: Tensor) -> Tensor:
        """[weights], for another process's `apply_flat`."""
        return torch.cat([grad.flatten() for grad in self._gradients(loss)])

    def apply_flat(self, gradient: Tensor, lr: float) -> None:
        parts = gradient.to(self.skipped).split([tensor.numel() for tensor in self._parameters])
        self._apply([part.view(t.shape) for part, t in zip(parts, self._parameters, strict=True)], lr)

    @torch.no_grad()
    def _apply(self, found: Sequence[Tensor], lr: float) -> None:
        # The fused kernel walks a gradient and its parameter in step, so they must be laid out alike.
        grads = [
            grad if grad.stride() == tensor.stride() else torch.empty_like(tensor).copy_(grad)
            for grad, tensor in zip(found, self._parameters, strict=True)
        ]
        self.grad_norm = torch.nn.utils.get_total_norm(grads, foreach=True)
        broken = (~self.grad_norm.isfinite()).float()
        self.skipped += broken
        shrink = (self.grad_norm / self._max_grad_norm).clamp(min=1.0)
        everything = (self._parameters, grads, self._first, self._second, self._steps)
        for ratio, members in self._groups.items():
            parameters, own, first, second, steps = ([group[n] for n in members] for group in everything)
            if self._kind == "adam":
                adam(
                    parameters, own, first, second, [], steps,
                    fused=True, grad_scale=shrink, found_inf=broken, lr=lr * ratio,
                    beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
                )  # fmt: skip
                continue
            # These two cannot skip on the device, so the host has to look.
            if broken:
                return
            own = torch._foreach_div(own, shrink)  # type: ignore[assignment]
            if self._kind == "sgd":
                sgd(
                    parameters, own, list(first), foreach=True, lr=lr * ratio,
                    momentum=self._momentum, dampening=0, weight_decay=0, nesterov=False, maximize=False,
                )  # fmt: skip
            else:
                rmsprop(
                    parameters, own, second, [], [], steps, foreach=False, lr=lr * ratio,
                    alpha=0.99, eps=1e-5, weight_decay=0, momentum=0, centered=False,
                )  # fmt: skip

    def arrays(self) -> Tensors:
        """Views, on a CPU."""
        return {f"optimizer.{name}": tensor.cpu().numpy() for name, tensor in self.state().items()}

    def load(self, arrays: Tensors) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(torch.from_numpy(arrays[f"optimizer.{name}"]))

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        groups = {"first": self._first, "second": self._second, "steps": self._steps}
        tensors = {
            f"{kind}.{name}": t
            for kind, group in groups.items()
            for name, t in zip(self._names, group, strict=True)
        }
        return {**tensors, "skipped": self.skipped}
