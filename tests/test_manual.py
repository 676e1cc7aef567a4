"""The manual's examples run, and its relative links resolve.

A page's code blocks are processed in order, in an empty directory:

- a block that follows `<!-- file: NAME -->`, or a `toml` or `csv` block that starts with `# NAME`, is written to NAME;
- `python` blocks run in one namespace;
- the `ocl-recur` lines of `sh` blocks run;
- other blocks, such as `console`, are skipped.

A tutorial's code must generate the images that it links to. `make pictures` copies them to the page's directory.
"""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import matplotlib.pyplot as plt
import pytest
from markdown_it import MarkdownIt

from ocl_recur import cli, methods

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# text_embeddings.py needs a sentence model, so a separate test runs it with a fake one.
SCRIPTS = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name != "text_embeddings.py"]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def parse_markdown(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def iter_steps(page):
    """Yield `(action, line number or file name, text)` for each executable block or command of `page`."""
    tokens = parse_markdown(page)
    for previous, block in zip([None, *tokens], tokens, strict=False):
        if block.type != "fence":
            continue
        file_name_match = (
            previous and previous.type == "html_block" and re.match(r"<!-- file: (\S+) -->", previous.content)
        )
        if file_name_match := file_name_match or (
            block.info in ("toml", "csv") and re.match(r"# (\S+\.(?:toml|csv))\n", block.content)
        ):
            yield "write", file_name_match[1], block.content
        elif block.info == "python":
            yield "python", block.map[0] + 1, block.content
        elif block.info == "sh":
            for line in re.findall(r"(?m)^ocl-recur .*", block.content.replace("\\\n", " ")):
                yield "command", block.map[0] + 1, line


def run_page(page, monkeypatch):
    namespace = {"__name__": "__main__"}
    for action, location, text in iter_steps(page):
        if action == "write":
            Path(location).write_text(text, encoding="utf-8")
        elif action == "python":
            exec(compile("\n" * location + text, page, "exec"), namespace)  # so that a traceback has the page's line
        else:
            monkeypatch.setattr(sys, "argv", shlex.split(text, comments=True))
            with pytest.raises(SystemExit) as exit_info:
                cli.main()
            assert not exit_info.value.code, f"{page.name}, line {location}: {text}"


@pytest.fixture
def isolated_environment(tmp_path, monkeypatch):
    """Run in an empty directory, with downloads disabled and without the methods registered by earlier pages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OCL_RECUR_DATA", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(methods, "_registered_methods", {})
    plt.switch_backend("agg")
    yield
    plt.close("all")
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.usefixtures("isolated_environment")
@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_steps(page))], ids=get_page_id)
def test_page_examples_run(page, monkeypatch):
    run_page(page, monkeypatch)
    if page.parent.name == "tutorials":
        linked_images = re.findall(r"\]\((\S+\.png)\)", page.read_text(encoding="utf-8"))
        assert sorted(linked_images) == sorted(image.name for image in Path().glob("*.png"))
        for image in linked_images if os.environ.get("OCL_RECUR_KEEP_PICTURES") else ():
            shutil.copy(image, page.parent)


@pytest.mark.usefixtures("isolated_environment")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```python\nx = 1\n```\n\n```python\nassert x == 2, 'not two'\n```", "not two"),
        ("```toml\n# a.toml\nsource = 'sea'\nsed = 1\n```\n\n```sh\nocl-recur run a.toml \\\n --out a\n```", "'sed'"),
    ],
    ids=["python", "command"],
)
def test_failing_example_is_detected(text, message, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=message):
        run_page(page, monkeypatch)


@pytest.mark.usefixtures("isolated_environment")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_example_script_runs(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--quick"])
    runpy.run_path(str(script), run_name="__main__")
    assert "accuracy" in capsys.readouterr().out.lower()


def get_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_markdown(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    inline = [child for token in parse_markdown(page) for child in token.children or ()]
    links = [urlsplit(unquote(link)) for item in inline if (link := item.attrGet("href") or item.attrGet("src"))]
    targets = {link.geturl(): page.parent / (link.path or page.name) for link in links if not link.scheme}
    assert [link for link, target in targets.items() if not target.exists()] == []
    headings = {link: urlsplit(link).fragment for link, target in targets.items() if target.suffix == ".md"}
    assert [
        link for link, heading in headings.items() if heading and heading not in get_heading_anchors(targets[link])
    ] == []
