"""CUDA graphs' rules on a CPU: a capture keeps the operators and their tensors, and none of the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# They make the host wait for the device, or bring data from the host.
ILLEGAL = {
    aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal, aten.is_nonzero,
    aten.lift_fresh,
}  # fmt: skip


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masks = args[1] if operator.overloadpacket in (aten.index, aten.index_put_) else ()
        if operator.overloadpacket in ILLEGAL or any(m is not None and m.dtype == torch.bool for m in masks):
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tree_leaves((given | kwargs).get(argument.name, []))
                self.overwritten += [(tensor.data, tensor.detach().clone()) for tensor in written]
        out = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs, out))
        return out

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None and new is not None and old is not new:
                    old.data.copy_(new)


class TapeGraphs:
    """Stands in for `CudaGraphs`."""

    def warm_up(self, work):
        return work()

    def capture(self, work):
        tape = Tape()
        try:
            with tape:
                return work(), tape.replay
        finally:
            tape.undo()  # a capture runs nothing
