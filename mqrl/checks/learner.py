"""Tries the GPU and builds the trainer for `mqrl check`, in a process that a bad driver may crash."""

from typing import Any

import torch

from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.errors import BadInput
from mqrl.run.configure import stored_config
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.training.gpu.device import choose_device, why_no_gpu
from mqrl.training.host import host_has_gpu
from mqrl.wire.spaces import EnvSpec


def answer(request: dict[str, Any], retrier: Retrier) -> list[Finding]:
    """Returns a finding on each distinct network, if the spaces are known, and then one on the GPU."""
    found = [try_gpu(request["device"])]
    if request["spaces"]:
        config, spec = stored_config(request["config"]), EnvSpec.from_json(request["spaces"])
        record = Record.first(config, spec)
        for entry in {entry.shape: entry for entry in record.policies.values()}.values():
            if record.algorithm.sends_trajectories:  # on the CPU, so that a fault of the GPU is reported once
                network = record.algorithm.make_policy_trainer(entry, torch.device("cpu")).network
            else:
                network = record.algorithm.make_network(entry.net_spec)
            whose = entry.name and f"{entry.name}: "
            weights = sum(tensor.numel() for tensor in network.parameters())
            found.insert(-1, ok("network", f"{whose}{entry.net_spec}, with {weights:,} weights"))
    return found


def try_gpu(setting: str) -> Finding:
    """Returns a finding on the device that `learner.device` picks, after computing on it if it is a GPU."""
    try:
        device = choose_device(setting)
    except BadInput as error:
        return failed("gpu", str(error))
    if setting == "cpu":
        return ok("gpu", "not tried, as learner.device is cpu")
    if device.type == "cpu":
        if not host_has_gpu():
            return ok("gpu", "none, so the learner uses the CPU")
        return warning("gpu", f"There is an NVIDIA driver, but {why_no_gpu()}.")
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
        free, total = torch.cuda.mem_get_info()
    except RuntimeError as error:
        fix = "Free its memory, install a torch that is built for it, or set learner.device=cpu."
        return failed("gpu", f"It cannot compute: {str(error).splitlines()[0].rstrip('.')}. {fix}")
    return ok("gpu", f"{torch.cuda.get_device_name()}, with {free / 1e9:.1f} of {total / 1e9:.1f} GB free")
