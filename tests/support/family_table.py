"""Checks every template and writes the table of families in docs/formats.md: `make families`."""

import re
from collections import defaultdict

from harness.processes import ROOT
from tests.support import families, files
from tests.support.families import SYNTAXES, TOOLS, Family, assert_read_back, strict
from tokenwire_server.tokenizers.guidance import guidance_tokenizer

PAGE = ROOT / "docs/formats.md"
TABLE = re.compile(r"\| Templates \|.*\n(?:\|.*\n)+")
_VARIANT = re.compile(r"(_v\d+)?(_training)?$")


def _code(text):
    return "`" + text.replace("|", "\\|") + "`"


def _cells(family):
    facts = family.model.description
    lines = dict(line.partition(": ")[::2] for line in facts.reply_syntax.splitlines())
    thought = (
        _code(lines["thought"].replace("‹text›", "…").replace("\\n", "").strip())
        if "thought" in lines
        else "none"
    )
    if not facts.tool_call_parser:
        return thought, "none", "structured output"
    argument = next((text for label, text in lines.items() if label.endswith("argument")), "…")
    call = re.sub("‹(name|key|value)›", r"\1", lines["call"].replace("‹arguments›", argument))
    assert family.accepts(family.ids_of(family.turns[-1]), tools=strict(TOOLS))
    return thought, _code(call.replace("\\n", "")), "all"


def table():
    """Returns the table, and how many templates were read back."""
    rows, count = defaultdict(dict), 0
    for name, template in files.trl_templates().items():
        family = families.family(name) if name in SYNTAXES else Family(template)
        if family.has_markup:
            assert_read_back(family)
            names = rows[_cells(family)]
            if _VARIANT.sub("", name, count=1) not in names:
                names[name.removesuffix("_training")] = None
            count += 1
            guidance_tokenizer.cache_clear()  # It would keep every template's tokenizer in memory.
    lines = [f"| {', '.join(names)} | {' | '.join(cells)} |\n" for cells, names in rows.items()]
    heading = "| Templates | Reasoning | A call | Grammars |\n|---|---|---|---|\n"
    return heading + "".join(lines), count


if __name__ == "__main__":
    text, _ = table()
    PAGE.write_text(TABLE.sub(lambda _: text, PAGE.read_text()))
