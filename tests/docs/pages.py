"""The manual's pages, their fenced blocks, and the marks that stand on the line above a fence.

<!-- file: NAME -->                 the reader is to save the block under that name
<!-- not run: REASON -->            the block cannot run in CI
<!-- not run (START): REASON -->    nor can its one line that starts like this
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

PROGRAMS = ("sh", "python", "toml")
DISPLAYS = ("c", "console", "json", "text")

_FENCE = re.compile(r"^((?:<!--.*-->\n)*)( *)```(.*)\n((?s:.*?))^\2```$", re.MULTILINE)
_MARK = re.compile(r"<!-- (?:file: (?P<file>[\w.]+)|not run(?: \((?P<start>.+?)\))?: (?P<reason>\S.+)) -->")


@dataclass(frozen=True)
class Block:
    place: str  # PAGE:LINE
    language: str
    text: str
    to_run: str  # the text without what is exempt
    file: str | None


def blocks(page: Path) -> list[Block]:
    source = page.read_text()
    found = []
    for fence in _FENCE.finditer(source):
        line = source.count("\n", 0, fence.start(3)) + 1
        found.append(_block(f"{page.name}:{line}", fence[1].splitlines(), fence[3], fence[4]))
    stray = re.search(r"```|~~~|<!-- *(not run|file)", prose(page))
    assert not stray, f"{page.name} has a stray {stray[0]!r}. A mark goes right above its fence."
    return found


def prose(page: Path) -> str:
    return _FENCE.sub("", page.read_text())


def commands(script: str) -> list[list[str]]:
    """The words of each simple command, without comments and leading variables."""
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        found.append([])
        for word in words:
            if not word.strip("();<>|&"):
                found.append([])
            elif found[-1] or not re.match(r"[A-Z_]+=", word):
                found[-1].append(word)
    return [words for words in found if words]


def _block(place: str, marks: list[str], language: str, text: str) -> Block:
    assert language in PROGRAMS + DISPLAYS, f"{place}: the language must be one of {PROGRAMS + DISPLAYS}."
    lines, file = text.splitlines(keepends=True) if language in PROGRAMS else [], None
    for written in marks:
        mark = _MARK.fullmatch(written)
        assert mark, f"{place}: {written} is none of these marks:\n{__doc__}"
        if mark["file"]:
            file = mark["file"]
        elif mark["start"]:
            exempt = [line for line in lines if line.startswith(mark["start"])]
            assert len(exempt) == 1, f"{place}: {len(exempt)} lines start with {mark['start']!r}."
            lines.remove(exempt[0])
        else:
            lines = []
    return Block(place, language, text, "".join(lines), file)
