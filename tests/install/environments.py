"""Virtual environments that hold what some requirements call for, and nothing else."""

import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def installed_for(needs, extras=()):
    """The distributions that pip would install for these requirements."""
    for need in map(Requirement, needs):
        if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := metadata.distribution(need.name))
            yield from installed_for(found.requires or (), need.extras)


def environment(folder, needs):
    """Returns its site-packages. They are linked from this environment, as pip would take minutes."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in {found.name: found for found in installed_for(needs)}.values():
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(found.locate_file(name))
    return site
