"""The ranges of the dependencies. `scripts.lowest_versions` installs their lower ends and tries them."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.lowest_versions import ROOT, lowest_pins


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_the_script_pins_every_dependency_and_has_a_run_for_every_extra():
    pinned = {need.name for need in map(Requirement, lowest_pins()) if str(need.specifier).startswith("==")}
    assert pinned >= {Requirement(need).name for need in project(".")["dependencies"]} | {"ale-py", "mpe2"}


def test_the_light_install_has_the_same_bounds():
    full, light = project("."), project("light")
    assert set(light["dependencies"]) < set(full["dependencies"])
    assert light["optional-dependencies"].items() < full["optional-dependencies"].items()


def test_what_the_set_up_installs_lies_within_the_bounds():
    lines = (line.partition("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    pinned = {canonicalize_name(name): version for name, _, version in lines}
    for need in (Requirement(pin.replace("==", ">=")) for pin in lowest_pins()):
        assert pinned[canonicalize_name(need.name)] in need.specifier, need


@pytest.mark.parametrize(("python", "wanted"), [("3.13", True), ("3.14", False)])
def test_the_set_up_leaves_box2d_out_where_it_has_no_wheel(python, wanted):
    needs = map(Requirement, project(".")["optional-dependencies"]["dev"])
    (box2d,) = (need for need in needs if "box2d" in need.extras)
    assert box2d.marker.evaluate({"python_version": python, "platform_machine": "x86_64"}) == wanted
