"""Copies of versions whose writer was killed part way. No reader sees them, but they take up room.

Nothing tells one from a copy that is still being written. So a sweep removes only what has not changed
since it was listed, and a writer that was swept all the same writes again.
"""

from collections.abc import Iterable, Mapping

from mqrl.store.layout import Bundle, RunStore

COPIES = ("champions", "best", "pins", "trainers")


def find_leftovers(objects: RunStore, kinds: Iterable[str] = COPIES) -> list[Bundle]:
    found = []
    for kind in kinds:
        bundles = objects.bundles(kind, half_written=True)
        if kind == "trainers":  # each is the first part of a pin
            pinned = {pin.number for pin in objects.bundles("pins")}
            found += [bundle for bundle in bundles if bundle.number not in pinned]
        else:
            found += [bundle for bundle in bundles if not bundle.whole]
    return found


def remove_leftovers(objects: RunStore, listed: list[Bundle]) -> None:
    still = find_leftovers(objects, {bundle.kind for bundle in listed})
    objects.remove(bundle for bundle in listed if bundle in still)


def write_copy(objects: RunStore, bundle: Bundle, parts: Mapping[str, bytes]) -> None:
    """It also sweeps its kind."""
    earlier = find_leftovers(objects, [bundle.kind])
    objects.write(bundle, parts)
    if bundle.stem not in {whole.stem for whole in objects.bundles(bundle.kind)}:
        objects.write(bundle, parts)
    remove_leftovers(objects, earlier)
