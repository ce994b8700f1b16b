"""The lists in surface/: a line for each thing that is public, and under it, indented, its parts.

A part is one word. In `NAME:TYPE`, the type is left out where only null has been seen.
"""

import os
import re
import textwrap
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("surface")
COMMAND = "SURFACE={} pytest tests/release/test_surface.py"


def require_listed(name, found, folder=FOLDER):
    """`found` has the parts of each thing. SURFACE=add lists what is new; SURFACE=replace also forgets."""
    file, mode = folder / f"{name}.txt", os.environ.get("SURFACE")
    listed = read(file)
    gone, new = _lacking(listed, found), _lacking(found, listed)
    if gone and mode != "replace":
        pytest.fail(
            f"Programs that use these would break:\n  {'; '.join(gone)}\n"
            "Bring them back, beside any new name. Only if no release has had them, "
            f"run: {COMMAND.format('replace')}",
            pytrace=False,
        )
    if mode in ("add", "replace"):
        _write(file, {thing: _merged(parts, listed.get(thing, ())) for thing, parts in found.items()})
    elif new:
        pytest.fail(
            f"These are new, and a release would promise them for ever:\n  {'; '.join(new)}\n"
            f"Make them private, or document them and run: {COMMAND.format('add')}",
            pytrace=False,
        )


def read(file):
    listed = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        if line.startswith(" "):
            listed[next(reversed(listed))] += line.split()
        else:
            listed[line] = []
    return listed


def _lacking(these, those):
    lacking = []
    for thing, parts in these.items():
        if thing not in those:
            lacking.append(thing)
        else:
            lacking += [f"{thing}: {part}" for part in parts if not _is_among(part, those[thing])]
    return lacking


def untyped(part):
    return re.sub(r":[a-z]+$", "", part)


def _is_among(part, others):
    """Null stands for any type."""
    return any(part in (other, untyped(other)) or untyped(part) == other for other in others)


def _merged(parts, before):
    typed = {untyped(part): part for part in before}
    return sorted({typed.get(part, part) for part in parts})


def _write(file, listed):
    wrapper = textwrap.TextWrapper(110, "    ", "    ", break_long_words=False, break_on_hyphens=False)
    lines = [line for thing in sorted(listed) for line in (thing, *wrapper.wrap(" ".join(listed[thing])))]
    file.write_text("\n".join(lines) + "\n")
