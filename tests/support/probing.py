"""The probe of an environment, run in this process."""

import contextlib
import functools
from unittest import mock

from mqrl.checks import probe
from mqrl.run.configure import load_config
from mqrl.run.retry import Retrier


def probed(target, settings=None, *, thorough=False, **kwargs):
    """The probe's last answer, from this process, and so without the watchdog that would end it."""
    orders = {
        "config": load_config(target, {"env.kwargs": kwargs, **(settings or {})}).table(),
        "thorough": thorough,
    }
    with mock.patch("mqrl.checks.probe.Watchdog") as watchdog:
        watchdog().watching = contextlib.nullcontext
        return list(probe.answers(orders, Retrier()))[-1][0]


@functools.cache
def cartpole_probed():
    return {**probed("CartPole-v1"), "imported": []}
