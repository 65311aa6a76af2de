"""The manual keeps up with the code."""

import re
import subprocess
import sys
from dataclasses import fields
from unittest.mock import patch

import pytest

from harness.processes import ROOT
from tests.support import files
from tests.support.manual import PAGES, example
from tests.support.replies import parsed_calls, read, written
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tokenwire_server.app.settings import GatewaySettings, ServeSettings, flag_of
from tokenwire_server.cli import settings
from tokenwire_server.formats import registry


def test_every_option_is_described():
    kinds = [ServeSettings, GatewaySettings, settings.ChatSettings, settings.InfoSettings]
    kinds += [settings.TokenizeSettings, settings.DetokenizeSettings, settings.BatchSettings]
    names = {field.name for kind in kinds for field in fields(kind)}
    options = set(map(flag_of, names - {"model", "text", "ids", "input"}))
    pages = (ROOT / "docs/configuration.md", ROOT / "docs/terminal.md")
    described = re.findall(r"--[a-z-]+", "".join(page.read_text() for page in pages))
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


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []


@patch.dict(registry.TOOL_FORMATS)
def test_the_recipe_for_a_format_works():
    recipe = {}
    exec(example("extending.md#a-tool-call-format:python"), recipe)
    registry.TOOL_FORMATS["granite"] = lambda _: recipe["GRANITE"]
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}<|tool_call|>"
        "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    model = load(files.folder_for_template(template))
    model = model.with_engine(ScriptedEngine(model.tokenizer))
    assert model.facts.tool_call_parser == "granite"
    calls = [("note", {"s": "é"}), ("ping", {})]
    assert parsed_calls(read(model, [written(model, calls=calls)], tool_choice="required")) == calls


def test_the_clients_examples_pass_mypy_and_a_misspelt_key_does_not(tmp_path):
    names = "README.md:python", "client.md:python", "batches.md#from-python:python"
    programs = dict(zip("abc", map(example, names), strict=True))
    programs["d"] = programs["b"].replace('"content": "Another."', '"contnet": "Another."')
    for name, code in programs.items():
        (tmp_path / f"{name}.py").write_text(code)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports", "silent", "."]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(re.findall(r"(?m)^(\w+).py:\d+: error", printed)) == {"d"}, printed
