"""The changelog's lines bring back the defaults of 0.1.0, whose `mqrl config` wrote the files in written/."""

import tomllib
from pathlib import Path

import pytest
import tomli_w

from mqrl.config.tables import flatten, merge
from mqrl.run.configure import load_config, stored_config
from tests.docs.pages import ROOT, blocks
from tests.release.commands import mqrl

WRITTEN = Path(__file__).with_name("written")
TABLES = ("algo", "network", "collector", "staleness", "autoscale")
# These now follow the data, and the changelog's table of upgrade steps has rows of their own for them.
OF_THE_DATA = {"algo.reward_scale", "algo.value_range", "network.image_scale"}


def lines_for(algo):
    found = [tomllib.loads(block.text) for block in blocks(ROOT / "CHANGELOG.md") if block.language == "toml"]
    lines = {table["algo"]["name"]: table for table in found if "algo" in table}
    (for_all,) = (table for table in found if "algo" not in table)
    lines["rainbow"] = merge(lines["dqn"], {"algo": {"name": "rainbow", "epsilon": 0.1}})
    return merge(for_all, lines.get(algo, {"algo": {"name": algo}}))  # whose defaults have not changed


def settings_of(table):
    return flatten({name: table[name] for name in TABLES})


@pytest.mark.parametrize("algo", sorted(file.stem for file in WRITTEN.glob("*.toml")))
@pytest.mark.parametrize("over_the_file", [False, True])
def test_the_lines_give_a_new_run_the_settings_that_a_stored_one_has(algo, over_the_file, tmp_path):
    old = tomllib.loads((WRITTEN / f"{algo}.toml").read_text())
    start = old if over_the_file else {"env": {"target": old["env"]["target"]}}
    (file := tmp_path / "run.toml").write_text(tomli_w.dumps(merge(start, lines_for(algo))))
    new = settings_of(mqrl("config", file, "--steps", 300_000, "--set", "learner.device=cpu"))
    stored = settings_of(as_stored(WRITTEN / f"{algo}.toml", old))
    assert {key for key in stored if new[key] != stored[key]} <= OF_THE_DATA


def as_stored(file, old):
    """What a record of 0.1.0 means, which has only the settings of its day."""
    read = load_config(str(file), {}).model_dump(mode="json")
    kept = {name: {key: read[name][key] for key in old[name]} for name in TABLES}
    return stored_config(read | kept).model_dump(mode="json")
