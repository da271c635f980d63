"""The manual's links lead somewhere, and its keys and versions are the code's."""

import re
import runpy

import pytest
from manual_pages import PAGES, README, REFERENCE, ROOT, inline_tokens, page_id, tokens

from phalanx.checkpoint import catalog
from phalanx.record import ring

KEYS = runpy.run_path(str(ROOT / "docs" / "keys.py"))


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    found, parsed = set(), tokens(page)
    for heading in (parsed[index + 1] for index, token in enumerate(parsed) if token.type == "heading_open"):
        slug = re.sub(r"[^\w -]", "", "".join(part.content for part in heading.children).lower()).replace(" ", "-")
        names = (f"{slug}-{repeat}" if repeat else slug for repeat in range(len(found) + 1))
        found.add(next(name for name in names if name not in found))
    return found


def links(page):
    targets = (part.attrs.get("href") or part.attrs.get("src") for part in inline_tokens(page))
    return [target for target in targets if target and not re.match(r"\w+:", target)]


def broken_links(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `engine: auto`\n## A\n## A\n```\n# code\n[x](code.md)\n```\n"
        "[x](#engine-auto) [x](page.md#a-1) [x](#code) ![x](gone.svg)\n\n| a |\n| - |\n| [x](gone.md#a) |\n"
    )
    assert broken_links(page) == ["#code", "gone.svg", "gone.md#a"]


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {README} <= {ROOT / link for link in links(README)}


def test_the_page_of_keys_is_fresh():
    assert KEYS["PAGE"].read_text("utf-8") == KEYS["page"](KEYS["read_meanings"]()), "run python docs/keys.py"


@pytest.mark.parametrize(
    ("change", "message"), [({"lora.rank": ""}, "no meaning for lora.rank"), ({"gone": "old"}, "has gone, and Job")]
)
def test_keys_and_meanings_must_pair_up(change, message):
    meanings = KEYS["read_meanings"]()
    with pytest.raises(ValueError, match=message):
        KEYS["page"](meanings | {"job": meanings["job"] | change})


def test_the_versions_of_the_stored_formats_are_the_codes():
    stated = re.findall(r"^\| \[(\w+)\]\(#\w+\) \| (\d+) \|", (REFERENCE / "formats.md").read_text("utf-8"), re.M)
    assert stated == [("checkpoint", str(catalog.FORMAT)), ("record", str(ring.FORMAT))]
