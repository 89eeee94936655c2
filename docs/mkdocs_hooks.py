"""MkDocs hooks that build the site from pages written for GitHub, and from a package in three folders."""

import os
import re
import shutil
import tomllib
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority, get_plugin_logger
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
ROOT_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")
SOURCE = ROOT / "build/docs-source"

# Code comes first, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(
    r"(`+).*?\1|\[(?P<text>[^][]*)\]\((?P<path>[^):#\s]+)(?P<anchor>#[^)\s]*)?\)", re.DOTALL
)
SPHINX_ROLE = re.compile(r":(?:class|func|meth|attr|mod):<code>~?([\w.]+)</code>")

log = get_plugin_logger("links")


@event_priority(100)  # before mkdocstrings looks for the folder
def on_config(config: MkDocsConfig) -> None:
    """Lay the package out as it is installed, since mkdocstrings takes each package from one folder."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    shutil.rmtree(SOURCE, ignore_errors=True)
    for package, folder in sorted(project["tool"]["setuptools"]["package-dir"].items()):
        target = SOURCE.joinpath(*package.split("."))
        shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages at the repository's root. The README becomes the home page."""
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Turn links between the repository's files into links between the site's."""
    site = {Path(file.abs_src_path).resolve(): file.src_uri for file in files if file.abs_src_path}
    folder = Path(page.file.abs_src_path).parent

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0].replace(r"\|", "|")  # only GitHub needs that escape in a table's code
        target = (folder / match["path"]).resolve()
        if target in site:
            path = Path(os.path.relpath(site[target], Path(page.file.src_uri).parent)).as_posix()
            return f"[{match['text']}]({path}{match['anchor'] or ''})"
        if not target.exists():
            log.warning(f"{page.file.src_uri} links to {match['path']}, which does not exist")
        return match["text"]  # a source file has no page

    return CODE_OR_LINK.sub(relink, markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Show the docstrings' Sphinx roles as code, linked if the reference has the name."""
    module = re.search(r"^::: (\S+)", page.markdown, re.MULTILINE)

    def link(match: re.Match[str]) -> str:
        name = match[1]
        path = name if name.startswith("fulgurite.") else f"{module[1]}.{name}"
        return f'<autoref identifier="{path}" optional><code>{name}</code></autoref>'

    return SPHINX_ROLE.sub(link, html) if module else html
