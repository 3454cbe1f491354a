"""MkDocs hooks, so that one set of links works both in the repository and in the site."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
LINK = re.compile(r"\[(?P<text>[^][]+)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in ROOT_PAGES:
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """The root's pages join those of docs/. The site has no code, so links to it become text."""
    in_site = DOCS / page.file.src_uri
    source = ROOT / page.file.src_uri if page.file.src_uri in ROOT_PAGES else in_site

    def relink(link: re.Match[str]) -> str:
        target = (source.parent / link["path"]).resolve()
        if not target.exists():
            return link[0]  # MkDocs reports it.
        if target.parent == ROOT and target.name in ROOT_PAGES:
            target = DOCS / target.name
        if not target.is_relative_to(DOCS):
            return link["text"]
        return f"[{link['text']}]({os.path.relpath(target, in_site.parent)}{link['anchor'] or ''})"

    return LINK.sub(relink, markdown)
