import pytest

from mqrl.run.stored.champions import champions, promote
from mqrl.store import open_store
from mqrl.store.layout import RunStore, find_leftovers, remove_leftovers

PARTS = {"acting": b"acting", "rest": b"rest"}


@pytest.fixture
def objects(tmp_path):
    return RunStore(open_store(tmp_path), "run")


def after_put(objects, count, action):
    put, done = objects.store.put, []

    def watched(key, data):
        put(key, data)
        done.append(key)
        if len(done) == count:
            action()

    objects.store.put = watched


def kill():
    raise KeyboardInterrupt


@pytest.mark.parametrize("written", [1, 2])
def test_the_next_champion_clears_away_one_that_was_half_written(objects, written):
    after_put(objects, written, kill)
    with pytest.raises(KeyboardInterrupt):
        promote(objects, 1, PARTS)
    assert (champions(objects), len(objects.store.keys(""))) == ([], written)
    promote(objects, 2, PARTS)
    assert [(b.number, b.whole) for b in objects.bundles("champions", half_written=True)] == [(2, True)]


def test_a_sweep_spares_a_champion_that_was_finished_meanwhile(objects):
    listed = []
    after_put(objects, 1, lambda: listed.extend(find_leftovers(objects)))
    promote(objects, 1, PARTS)
    remove_leftovers(objects, listed)
    assert (len(listed), len(champions(objects))) == (1, 1)


def test_a_champion_that_is_swept_as_it_is_written_ends_up_whole(objects):
    after_put(objects, 1, lambda: remove_leftovers(objects, find_leftovers(objects)))
    promote(objects, 1, PARTS)
    assert objects.read(champions(objects)[0], "acting") == b"acting"
