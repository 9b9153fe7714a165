"""Sphinx's settings for `make docs`. The pages stay plain Markdown, so that a git host shows them too."""

import re

from sphinx.application import Sphinx

project = html_title = "Cypris"
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md"]
exclude_patterns = [".*", "site"]

extensions = ["myst_parser"]
myst_heading_anchors = 4  # Made as GitHub makes them.
highlight_language = "none"
smartquotes = False  # They would turn a flag's two hyphens into a dash.

html_theme = "furo"
html_static_path = html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_use_index = False


def add_navigation(_: Sphinx, page: str, source: list[str]) -> None:
    """The sidebar repeats the README's tables of pages. A page that they leave out fails the build."""
    if page != root_doc:
        return
    for group in source[0].partition("\n## Documentation\n")[2].split("\n### ")[1:]:
        caption, _, table = group.partition("\n")
        entries = [f"{title} <{path}>" for title, path in re.findall(r"^\| \[(.+?)\]\((.+?)\)", table, re.MULTILINE)]
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```\n"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
