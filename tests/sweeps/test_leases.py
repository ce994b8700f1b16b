"""Several hosts, each with its own view of one store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mqrl.sweeps import leases
from mqrl.sweeps.leases import LAPSE_S, Leases
from mqrl.sweeps.stored import StoredSweep
from tests.support.sweeps import add_config, stored_sweep


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(leases, "time", clock)
    return clock


def hosts(sweep, count):
    return [Leases(StoredSweep.open(sweep.store, sweep.name)) for _ in range(count)]


def watch(clock, seconds, host, meanwhile=lambda: None):
    for _ in range(int(seconds)):
        clock.now += 1
        meanwhile()
        host.look()


@pytest.mark.parametrize("kind", ["directory", pytest.param("minio_url", marks=pytest.mark.slow)])
def test_of_hosts_that_try_for_a_trial_at_once_no_two_get_it(kind, tmp_path, request):
    rivals = hosts(stored_sweep(tmp_path if kind == "directory" else request.getfixturevalue(kind)), 4)
    together = threading.Barrier(len(rivals))

    def try_for(host, trial):
        together.wait()
        return host.take(trial)

    with ThreadPoolExecutor(len(rivals)) as pool:
        for trial in range(10):
            won = list(filter(None, pool.map(try_for, rivals, [trial] * len(rivals))))
            rivals[0].look()
            assert len(won) == rivals[0].is_taken(trial)
            assert won or rivals[0].take(trial)


def test_a_silent_holder_loses_its_trial_with_all_that_was_known_of_it(tmp_path, clock):
    first, second = hosts(stored_sweep(tmp_path), 2)
    lease = first.take(0)
    lease.progress.curve, lease.progress.pruned = [[10, 1.0]], True
    watch(clock, 3 * LAPSE_S, second, lambda: first.renew(lease))
    watch(clock, LAPSE_S - 1, second)
    assert second.is_taken(0)
    watch(clock, 2, second)
    assert not second.is_taken(0)
    heir = second.take(0)
    assert (heir.generation, heir.progress.curve, heir.progress.pruned) == (2, [[10, 1.0]], True)
    first.renew(lease)
    for host in (first, second):
        host.look()
    assert (first.is_lost(lease), second.is_lost(heir)) == (True, False)


def test_time_in_which_a_host_could_not_look_counts_against_nobody(tmp_path, clock):
    first, second = hosts(stored_sweep(tmp_path), 2)
    first.take(0)
    second.look()
    clock.now += 10 * LAPSE_S
    second.look()
    assert second.is_taken(0)


def test_a_trial_that_is_given_up_is_free_at_once_and_one_that_has_ended_never_again(tmp_path):
    first, second, late = hosts(sweep := stored_sweep(tmp_path), 3)
    first.give_up(first.take(0))
    second.look()
    assert not second.is_taken(0)
    assert second.take(0)
    add_config(sweep, {}, 1.0)
    first.look()
    assert late.take(0) is None
    assert sweep.store.keys("s/sweep/leases") == []
