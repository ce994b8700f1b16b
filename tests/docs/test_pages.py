"""What can be checked by reading, which covers the blocks that are not run, and the text between them."""

import argparse
import ast
import json
import re
import runpy
import sys
import tomllib

import pytest
import typer

from mqrl.cli.app import make_app
from mqrl.config.tables import parse_assignments, run_overrides
from mqrl.run.configure import load_config
from scripts.config_reference import PAGE, reference
from tests.docs.pages import PAGES, ROOT, blocks, commands, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

CLI = typer.main.get_command(make_app())
SETTINGS = re.findall(r"^\| `([\w.]+)`", reference(), re.MULTILINE)
SECTIONS = {key.split(".")[0] for key in SETTINGS if "." in key} - {"policies"}
# Python's methods, files and JSON fields that only look like settings.
LOOKALIKES = {"env.step", "gateway.secret", "learner.py", "collector.py"}


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def typed_in(block):
    if block.language == "console":
        return commands("\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE)))
    return commands(block.text) if block.language == "sh" else []


def command_lines(page):
    in_blocks = [words for block in blocks(page) for words in typed_in(block)]
    return in_blocks + [span.split() for span in spans(page) if span]


def after_mqrl(words):
    """The arguments of mqrl, also under torchrun, docker or kubectl."""
    starts = [n for n, word in enumerate(words) if word.rpartition("/")[2] == "mqrl"]
    if starts and (starts[0] == 0 or words[0] == "torchrun" or "exec" in words):
        return words[starts[-1] + 1 :]
    return None


def find_command(arguments):
    command, rest = CLI, list(arguments)
    while rest and rest[0] in getattr(command, "commands", ()):
        command = command.commands[rest.pop(0)]
    assert command is not CLI, f"mqrl has no command {arguments[:1]}"
    return command, rest


def check_mqrl(arguments):
    command, rest = find_command(arguments)
    given = command.make_context("mqrl", rest).params
    if given.get("settings") or given.get("target"):
        named = (
            given.get(key) for key in ("algo", "collectors", "seed", "steps", "minutes", "target_return")
        )
        overrides = run_overrides(parse_assignments(given["settings"] or []), *named)
        target = given.get("target") or "CartPole-v1"
        load_config(target if (ROOT / target).is_file() or "." not in target else "CartPole-v1", overrides)


def test_the_table_of_settings_is_the_one_that_the_classes_give():
    assert PAGE.read_text().endswith(reference()), "run: python scripts/config_reference.py"


@each_page
def test_blocks_that_are_not_run_still_parse(page, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    for block in blocks(page):
        if block.language == "json":
            json.loads(block.text)
        elif block.language == "python":
            ast.parse(block.text)
        elif block.language == "toml" and not block.to_run:
            target = tomllib.loads(block.text).get("env", {}).get("target", "CartPole-v1")
            (tmp_path / "block.toml").write_text(block.text)
            load_config(str(tmp_path / "block.toml"), {"env.target": target})
        elif block.to_run != block.text:
            for arguments in filter(None, map(after_mqrl, typed_in(block))):
                check_mqrl(arguments)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("mqrl trian CartPole-v1", "no command"),
        ("docker compose exec learner mqrl top --fast", "--fast"),
        ("kubectl -n mqrl exec x -- mqrl versions pin", "(?i)missing"),
        ("X=1 torchrun -m -- mqrl learner --rum a &", "--rum"),
        (".venv/bin/mqrl train my_env.py:make \\\n --set algo.rate=1 # a comment", "algo.rate"),
    ],
)
def test_a_wrong_command_line_is_noticed(line, complaint):
    (words,) = commands(line)
    with pytest.raises(Exception, match=complaint):
        check_mqrl(after_mqrl(words))


@each_page
def test_the_commands_options_and_settings_that_the_text_names_exist(page):
    for span in spans(page):
        if re.match(r"mqrl [a-z]", span):
            command, rest = find_command(span.split()[1:])
            options = {option for parameter in command.params for option in parameter.opts}
            assert set(re.findall(r"--[a-z-]+", " ".join(rest))) <= options, span
        for key in re.findall(rf"(?<![\w./-])(?:{'|'.join(SECTIONS)})\.[a-z_]+\b(?![(/])", span):
            assert key in SETTINGS or key in LOOKALIKES, f"{key} is no setting"


@each_page
def test_the_files_and_make_targets_that_a_page_names_exist(page):
    folders = "benchmarks|deploy|docs|examples|mqrl|scripts|tests|workers"
    named = re.findall(rf"(?<![\w./:-])(?:{folders})/[\w./-]*[\w/]", page.read_text())
    made = ("deploy/secrets", "deploy/.env", "benchmarks/.peers")
    assert [path for path in named if not (path.startswith(made) or (ROOT / path).exists())] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    typed = command_lines(page)
    assert [words for words in typed if words[0] == "make" and words[1:] and words[1] not in targets] == []


@each_page
def test_every_link_leads_to_a_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_architecture_page_maps_every_package_and_no_other():
    layers = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    packages = {file.parent.relative_to(ROOT / "mqrl").as_posix() for file in ROOT.glob("mqrl/*/**/*.py")}
    packages = {package for package in packages if not package.startswith("algorithms/")}
    assert set(re.findall(r"^\| `([\w/]+)`", layers, re.MULTILINE)) == packages


def test_the_architecture_page_names_only_files_and_classes_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    files = re.findall(r"`([\w/]+\.(?:py|lua))`", page)
    assert len(files) > 30
    assert [file for file in files if not (ROOT / "mqrl" / file).is_file()] == []
    source = "".join(file.read_text() for file in ROOT.glob("mqrl/**/*.py"))
    assert [name for name in re.findall(r"`([A-Z][a-z0-9]\w+)`", page) if f"class {name}" not in source] == []


@pytest.mark.slow  # they import torch
def test_the_benchmarks_take_the_arguments_that_the_pages_give_them(monkeypatch):
    class Parsed(Exception):
        pass

    def parse_and_stop(*args):
        parse(*args)
        raise Parsed

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    lines = [words[2:] for page in PAGES for words in command_lines(page) if words[1:2] == ["-m"]]
    benchmarks = [words for words in lines if words[0].startswith("benchmarks.")]
    assert benchmarks
    for words in benchmarks:
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(Parsed):
            runpy.run_module(words[0], run_name="__main__")
