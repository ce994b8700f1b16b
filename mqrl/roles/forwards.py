"""Chooses what runs a network's forward pass."""

from mqrl.acting.forward import Forward, NumpyForward
from mqrl.acting.plan import Plan
from mqrl.algos.allocator import return_large_blocks
from mqrl.run.record import Record
from mqrl.store.layout import RunStore


def make_forward(
    record: Record, plan: Plan, objects: RunStore | None = None, *, long_lived: bool = False
) -> Forward:
    """`plan` is one of `record.plans`. A `long_lived` process is mqrl's own, and may tune its allocator."""
    if plan.is_mlp and record.config.collector.backend == "auto":
        return NumpyForward(plan)
    if long_lived and not plan.is_mlp:
        return_large_blocks()

    from mqrl.nets.choose import TorchForward, make_network

    return TorchForward(make_network(plan, record.config.import_dirs))
