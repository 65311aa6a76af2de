"""The manual's fenced blocks, and the few that tests/cli/test_examples.py cannot simply run."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

from harness.processes import BIN, ROOT
from tests.support import files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Blocks that need a real engine or another program, and the file whose test runs each.
RUN_ELSEWHERE = {
    "adapters.md:python": "tests/engines/test_adapters.py",
    "images.md:python": "tests/engines/test_images.py",
    "retrieval.md:python": "tests/engines/test_retrieval.py",
    "images.md#size:python": "tests/engines/test_images.py",
    "retrieval.md#rerankers-with-a-prompt:jinja": (
        "tests/service/pooling/test_prompted_rerankers.py"
    ),
    "retrieval.md#over-rest:sh": "tests/service/pooling/test_prompted_rerankers.py",
    "classifying.md:python": "tests/service/pooling/test_classify.py",
    "speech.md:python": "tests/engines/test_speech.py",
    "clients.md#codex:toml": "tests/interop/test_coding_agents.py",
    "clients.md#codex:json": "tests/interop/test_coding_agents.py",
    "clients.md#claude-code-and-the-anthropic-sdk:sh": "tests/interop/test_coding_agents.py",
    "tokenizer-plugins.md:python": "tests/cli/test_serve.py",
    "tokenizer-plugins.md:toml": "tests/cli/test_serve.py",
    "extending.md#a-tool-call-format:python": "tests/cli/test_manual.py",
}
# Blocks of `tokenwire serve` lines that are parsed but not started. tests/vllm gives their other
# flags to vLLM's own parser.
PARSED_ONLY = {
    "from-vllm.md:sh": "needs two GPUs",
    "parallelism.md:sh": "needs two nodes",
    "parallelism.md#data-parallelism:sh": "needs two nodes",
    "training.md:sh": "needs vLLM, on which tests/engines runs TRL with these flags",
    "adapters.md:sh": "needs vLLM, on which tests/engines serves adapters with these flags",
    "workers.md:sh": "needs vLLM, on which tests/engines runs two workers",
    "images.md:sh": "tests/engines already serves this model",
    "classifying.md:sh": "tests/service already serves this model",
    "speech.md:sh": "tests/engines already serves this model",
    "retrieval.md:sh": "tests/engines already serves these models",
}
NOT_RUN = {"architecture.md:text": "a diagram"}

# What the pages leave for their reader to fill in.
VARIABLES = {"API_KEY": "key", "ADMIN_KEY": "root", "MODEL": "./model", "FIRST_NODE": "127.0.0.1"}

# A server would block the shell, so its arguments are written down for the test to start it.
_SHELL = r"""
set -euo pipefail
tokenwire() {
    case $1 in
        serve | gateway) { printf '%s\0' "$@"; echo; } >> .servers ;;
        *) command tokenwire "$@" ;;
    esac
}
make() {
    local plan
    plan=$(command make --dry-run --directory "$CHECKOUT" "$@")
    eval "$(sed -n 's|^[^ ]*/tokenwire serve|tokenwire serve|p' <<< "$plan")"
}
curl() { command curl --fail-with-body --noproxy '*' "$@"; }
"""
_FENCE = re.compile(r"[\s>]*(```+|~~~+)(.*)")


class Block(NamedTuple):
    name: str
    """PAGE:LANGUAGE, or below a subheading PAGE#ANCHOR:LANGUAGE."""
    language: str
    code: str


def blocks_of(page):
    place, lines = page.name, iter(page.read_text().splitlines())
    for line in lines:
        if heading := re.match(r"##+ (.*)", line):
            place = f"{page.name}#{heading[1].lower().replace(' ', '-')}"
        elif fence := _FENCE.match(line):
            code = ""
            while (inner := next(lines)).strip("> ") != fence[1]:
                code += inner + "\n"
            yield Block(f"{place}:{fence[2]}", fence[2], code)


def example(name):
    (code,) = [block.code for page in PAGES for block in blocks_of(page) if block.name == name]
    return code


def _output_of(command, folder, env):
    done = subprocess.run(
        command, cwd=folder, env=env, input="Hi\n", capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_python(code, folder, env):
    return _output_of([sys.executable, "-c", code], folder, env)


def run_shell(code, folder, env):
    """Returns the output, and each server's arguments. What the code exports goes into `env`."""
    (servers := folder / ".servers").write_text("")
    printed = _output_of(["bash", "-c", f"{_SHELL}{code}env -0 > .exported"], folder, env)
    env |= (entry.split("=", 1) for entry in (folder / ".exported").read_text().split("\0")[:-1])
    return printed, [line.split("\0")[:-1] for line in servers.read_text().splitlines()]


def environment():
    """A reader's shell, without any key or address that would send an example elsewhere."""
    foreign = re.compile(r"(OPENAI|ANTHROPIC|MISTRAL|TOKENWIRE|MAKE|MFLAGS).*|.*_proxy", re.I)
    return {
        **{name: value for name, value in os.environ.items() if not foreign.fullmatch(name)},
        **VARIABLES,
        "PATH": os.pathsep.join([str(BIN), str(ROOT / ".tools/bin"), os.environ["PATH"]]),
        "CHECKOUT": str(ROOT),
        "COLUMNS": "120",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


def serve_lines(name):
    """The words after `tokenwire serve` on each line of a block."""
    _, lines = run_shell(example(name), files.new_folder(), environment())
    assert {line[0] for line in lines} == {"serve"}
    return [line[1:] for line in lines]


def run_example(name, content, replacements):
    """Runs a Python block in a folder with this content. Returns what it prints."""
    code = example(name)
    for old, new in replacements.items():
        assert old in code, f"{name} no longer has {old}"
        code = code.replace(old, new)
    return run_python(code, files.new_folder(content), environment())
