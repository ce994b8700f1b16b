"""Which of a project's files are shipped, and what unpacking refuses."""

import io
import subprocess
import zipfile
from pathlib import Path

import pytest

from mqrl.config.shipped import MAX_FILES, MAX_MB, Shipped
from mqrl.errors import BadInput, Corrupt
from mqrl.fleet import packing
from mqrl.fleet.packing import Project
from mqrl.run.stored.code import unpack


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def taken(root, store=None):
    with zipfile.ZipFile(io.BytesIO(Project(root, store).archive())) as archive:
        return sorted(name for name in archive.namelist() if not name.endswith("/"))


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


def zipped(*members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members:
            archive.writestr(member, content)
    return data.getvalue()


def entry(root="/home/me/project"):
    return Shipped(1, "0" * 64, root, root, ".", [], {})


@pytest.mark.parametrize("repository", [False, True])
def test_only_the_projects_own_files_are_taken_and_the_rest_is_listed(tmp_path, repository):
    kept = ["env.py", "maps/a [1] é.txt", "maps/keep.log", "odd\nname"]
    others = [".env", "maps/.key", "a.log", "build/x.so", "maps/big.bin", "py/pyvenv.cfg", "py/lib/m.py"]
    others += ["conda/conda-meta/history", "runs/r/x", "old/r/config/0000000001-0.record.ab.json"]
    others += ["__pycache__/env.pyc", "slurm-12_1.out", "logs/.gitkeep"]
    root = write(tmp_path / "project", dict.fromkeys(kept + others, "x"))
    write(root, {".gitignore": "\ufeff*.log\r\nbuild/\r\n", "maps/.gitignore": "*.bin\n!keep.log"})
    write(tmp_path, {"secret": "x"})
    links = {"out": "../secret", "to_hidden": ".env", "loop": "loop", "up": ".", "alias.py": "env.py"}
    for name, target in (links | {"levels": "maps"}).items():
        (root / name).symlink_to(target)
    if repository:
        git(root, "init")

    copies = ["alias.py", "levels/a [1] é.txt", "levels/keep.log"]
    assert taken(root, root / "runs") == sorted(kept + copies)
    summary = Project(root, root / "runs").summary()
    assert summary.startswith(f"Shipping 7 files (0.0 kB) from {root}:\n  alias.py\n  env.py\n")
    for line in (
        "'odd\\nname'",
        "ignored by git: a.log, build, maps/big.bin",
        "virtual environments: conda, py",
        "stores: old/r, runs",
        "links to what is not shipped: loop, out, to_hidden, up",
    ):
        assert f"  {line}" in summary


def test_the_rules_of_enclosing_and_nested_repositories_hold(tmp_path):
    files = ["sim/env.py", "sim/a.so", "sim/built.so", "sim/lib/m.py", "sim/lib/tmp", "scratch/env.py"]
    files += ["scratch/b.so"]
    write(tmp_path, dict.fromkeys(files, "") | {".gitignore": "*.so\nscratch", "sim/lib/.gitignore": "tmp"})
    git(tmp_path, "init")
    git(tmp_path / "sim/lib", "init")
    git(tmp_path, "add", "--force", "sim/built.so")
    assert taken(tmp_path / "sim") == ["built.so", "env.py", "lib/m.py"]
    assert taken(tmp_path / "scratch") == ["env.py"]  # it was asked for by name


def test_the_rules_of_a_repository_that_git_will_not_open_hold_too(tmp_path, monkeypatch):
    write(tmp_path, {"sim/env.py": "", "sim/key.json": "", "sim/mine": "", ".gitignore": "/sim/key.json"})
    git(tmp_path, "init")
    write(tmp_path, {".git/info/exclude": "mine"})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert taken(tmp_path / "sim") == ["env.py"]


def test_the_same_files_give_the_same_archive_and_unpack_as_they_were(tmp_path):
    first, second = (write(tmp_path / name, {"bin/sim": "#!/bin/sh", "env.py": ""}) for name in "ab")
    for root in (first, second):
        (root / "bin/sim").chmod(0o700)
        (root / "logs").mkdir()
    data = Project(first, None).archive()
    assert data == Project(second, None).archive()
    for _ in range(2):  # as when another process was quicker
        unpack(shipped := entry(), data)
    assert subprocess.run(shipped.folder / "bin/sim").returncode == 0
    assert not (shipped.folder / "env.py").stat().st_mode & 0o111
    assert (shipped.folder / "logs").is_dir()
    assert list(shipped.mirror.parent.iterdir()) == [shipped.mirror]


def test_a_project_past_a_limit_is_refused_with_its_largest_part(tmp_path, monkeypatch):
    write(tmp_path, {"env.py": "", "data/set.bin": ""})
    with (tmp_path / "data/set.bin").open("wb") as file:
        file.truncate(10**12)  # with no blocks, and far too large to read
    with pytest.raises(BadInput, match=f"(?s)more than the {MAX_MB} MB.*data: 1,000,000.0 MB"):
        Project(tmp_path, None)
    write(tmp_path, {".gitignore": "data", **{f"many/{n}": "" for n in range(5)}})
    monkeypatch.setattr(packing, "MAX_FILES", 5)
    with pytest.raises(BadInput, match="(?s)more than the 5 files.*many: 5"):
        Project(tmp_path, None)


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped", "."])
def test_an_archive_with_a_name_outside_its_folder_is_refused_whole(tmp_path, name):
    with pytest.raises(Corrupt, match="leads outside"):
        unpack(entry(), zipped(("env.py", ""), (name.format(tmp=tmp_path), "x")))
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_neither_a_link_nor_the_records_path_leads_out_of_the_mirror(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    unpack(shipped := entry("/../../../project"), zipped((link, str(tmp_path))))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [shipped.mirror / "project/link"]
    assert not Path(shipped.folder, "link").is_symlink()


def test_an_archive_that_is_damaged_or_past_a_limit_is_refused():
    declared = bytearray(zipped(("bomb", "x")))
    size_at = declared.index(b"PK\x01\x02") + 24
    declared[size_at : size_at + 4] = (MAX_MB * 10**6 + 1).to_bytes(4, "little")
    many = zipped(*((zipfile.ZipInfo(str(n)), "") for n in range(MAX_FILES + 1)))
    for data, complaint in ((bytes(declared), "holds more"), (many, "holds more"), (b"PK", "damaged")):
        with pytest.raises(Corrupt, match=complaint):
            unpack(entry(), data)
