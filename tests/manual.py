"""Reads the manual: its pages, and their code blocks, command lines and links."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_BLOCK = re.compile(r"^( *)(```+|~~~+)(.*?)\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def languages(page):
    return {language for _, _, language, _ in _BLOCK.findall(read(page))}


def blocks(page, *wanted):
    return [
        re.sub(f"(?m)^{indent}", "", code)
        for indent, _, language, code in _BLOCK.findall(read(page))
        if language in wanted
    ]


def commands(page):
    """The arguments of each ``fulgurite`` line in a shell block, also behind a launcher such as srun."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    split = [shlex.split(line, comments=True) for line in lines]
    return [words[words.index("fulgurite") + 1 :] for words in split if "fulgurite" in words]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", _BLOCK.sub("", read(page)))
