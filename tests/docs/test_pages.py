import re
from pathlib import Path

import pytest

from mqrl.config.loading import load_config
from scripts.config_reference import PAGE, reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_settings_is_the_one_that_the_classes_give():
    assert PAGE.read_text().endswith(reference()), "run: python scripts/config_reference.py"


def test_the_example_config_loads(tmp_path):
    example = re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "example.toml").write_text(example)
    config = load_config(str(tmp_path / "example.toml"), {})
    assert config.algo.lr.at(1_000_000) == pytest.approx(5.5e-4)
    assert config.env.wrappers[0].kwargs == {"max_episode_steps": 500}


def test_every_link_between_pages_leads_to_a_file():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
