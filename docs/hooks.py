"""MkDocs hooks and a griffe extension.

A linked file outside docs/ gets a generated page, so that the link also works on the built site.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.formatters import HtmlFormatter

DOCS_DIRECTORY = Path(__file__).resolve().parent
ROOT_DIRECTORY = DOCS_DIRECTORY.parent
LINK_PATTERN = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def _get_site_path(path: Path) -> str:
    """Return the path on the site of the repository file `path`."""
    if path.is_relative_to(DOCS_DIRECTORY):
        return path.relative_to(DOCS_DIRECTORY).as_posix()
    return f"repository/{path.relative_to(ROOT_DIRECTORY).as_posix().removesuffix('.md')}.md"


def _rewrite_links(text: str, source: Path, files: Files, config: MkDocsConfig) -> str:
    """Return `text` with its links relative to the site, and add their missing targets to `files`."""

    def rewrite_link(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if not (target.is_file() and target.is_relative_to(ROOT_DIRECTORY)):
            return link[0]  # MkDocs reports the broken link
        if files.get_file_from_path(name := _get_site_path(target)) is None:
            files.append(file := File.generated(config, name, content="", inclusion=InclusionLevel.NOT_IN_NAV))
            content = target.read_text(encoding="utf-8")
            file.content_string = (
                _rewrite_links(content, target, files, config)
                if target.suffix == ".md"
                else f"# {target.relative_to(ROOT_DIRECTORY).as_posix()}\n\n````{target.suffix[1:]}\n{content}````\n"
            )
        return Path(os.path.relpath(name, Path(_get_site_path(source)).parent)).as_posix()

    return LINK_PATTERN.sub(rewrite_link, text)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for file in files.documentation_pages():
        file.content_string = _rewrite_links(file.content_string, DOCS_DIRECTORY / file.src_uri, files, config)
    files.append(File.generated(config, "code.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Remove the note that is meant for readers of the Markdown source."""
    return re.sub(r"(?m)^`make docs` fills this page.*$", "", markdown)


class DoctestExamples(griffe.Extension):
    """Render a doctest as an example even if its docstring has no "Examples" heading."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and "Examples\n---" not in obj.docstring.value:
            obj.docstring.value = obj.docstring.value.replace("\n\n>>> ", "\n\nExamples\n--------\n>>> ", 1)
