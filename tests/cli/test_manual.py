"""The manual keeps up with the code."""

import re
from dataclasses import fields

import pytest

from harness.processes import ROOT
from tokenwire_server.app.settings import GatewaySettings, ServeSettings, flag_of
from tokenwire_server.cli import settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_option_is_described():
    kinds = [ServeSettings, GatewaySettings, settings.ChatSettings, settings.InfoSettings]
    kinds += [settings.TokenizeSettings, settings.DetokenizeSettings]
    names = {field.name for kind in kinds for field in fields(kind)}
    options = set(map(flag_of, names - {"model", "text", "ids"}))
    described = re.findall(r"--[a-z-]+", (ROOT / "docs/configuration.md").read_text())
    assert len(options) > 30
    assert options <= set(described)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
