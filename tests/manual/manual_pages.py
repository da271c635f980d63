"""Reads the manual's pages: their code blocks, and what they put in backticks."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
README, GUIDE, REFERENCE = ROOT / "README.md", ROOT / "docs" / "guide", ROOT / "docs" / "reference"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page_id(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def inline_tokens(page):
    return [part for token in tokens(page) for part in token.children or ()]


def code_spans(page):
    return [part.content for part in inline_tokens(page) if part.type == "code_inline"]


def code_blocks(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def commands(page):
    """Returns the lines of a page's shell blocks, and the lines after the prompt in its console blocks."""
    typed = [line for block in code_blocks(page, "sh") for line in block.splitlines()]
    return typed + [line for block in code_blocks(page, "console") for line in re.findall(r"^\$ (.*)", block, re.M)]


def files(page):
    """Returns the blocks that begin with a file name in a comment, by that name."""
    named = (re.match(r"# (\w+\.\w+)\n.*", block, re.DOTALL) for block in code_blocks(page, "python", "yaml"))
    return {match[1]: match[0] for match in named if match}
