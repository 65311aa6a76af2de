"""The manual keeps up with the code."""

import re

import pytest

from harness.processes import ROOT
from tokenwire_server.cli import settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_option_is_described():
    options = re.findall(r'"(--[a-z-]+)"', (ROOT / settings.__file__).read_text())
    described = re.findall(r"--[a-z-]+", (ROOT / "docs/configuration.md").read_text())
    assert len(options) > 30
    assert set(options) <= set(described)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
