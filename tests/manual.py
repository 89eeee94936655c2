"""Reads the manual: its pages, and their code blocks, command lines, links and anchors."""

import re
import shlex
from collections import Counter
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
    """The targets of inline links, reference links and images, without those to other sites."""
    prose = re.sub(r"`[^`]*`", "", _BLOCK.sub("", read(page)))
    found = re.findall(r'\]\(([^)\s]+)[^)]*\)|^\[[^]]+\]: +(\S+)|(?:src|href)="([^"]+)"', prose, re.MULTILINE)
    return [target for target in map("".join, found) if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ +(.*)", _BLOCK.sub("", read(page)), re.MULTILINE)
    titles = [re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings]
    slugs = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
    return {f"{slug}-{repeat}" if repeat else slug for slug in slugs for repeat in range(slugs[slug])}
