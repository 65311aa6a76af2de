"""Every fenced block of the manual, run page by page as a reader would run it."""

import re
from contextlib import ExitStack, closing

import pytest
import trustme

from harness.processes import ROOT, SMOLLM2, Tokenwire
from tests.support import checkpoints, files, manual
from tests.support.backends import gpt2_rank_file
from tests.support.commands import SCRIPTED, parsed
from tests.support.families import Family
from tests.support.manual import NOT_RUN, PAGES, PARSED_ONLY, RUN_ELSEWHERE, blocks_of
from tests.support.server import Server, load

LISTED = [*RUN_ELSEWHERE, *PARSED_ONLY, *NOT_RUN]
STAND_INS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": SMOLLM2,
    "0.0.0.0": "127.0.0.1",
    ".venv/bin/": "",
    "NAME": "test",
}


def files_for(page):
    """The files that a page takes its reader to have."""
    if page == "mistral.md":
        return {f"mistral-model/{path.name}": path for path in checkpoints.tiny_mistral().iterdir()}
    if page == "tokenizers.md":
        return {"model/tiktoken.model": gpt2_rank_file()[0]}
    content = {f"model/{path.name}": path for path in files.qwen_folder().iterdir()}
    if page == "access.md":
        issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
        content["ca.pem"] = authority.cert_pem.bytes()
        content["server.pem"] = issued.cert_chain_pems[0].bytes()
        content["server.key"] = issued.private_key_pem.bytes()
    return content


@pytest.fixture(scope="module")
def smollm2():
    with closing(Server(load(files.hub_files(SMOLLM2)))) as server:
        yield server


@pytest.fixture
def server(page, smollm2, start):
    """The server that a page takes to be running, until it starts one itself."""
    if page.name == "formats.md":
        server = Server(Family(files.trl_templates()["gemma4"]).model)
        with closing(server):
            yield server
    elif page.name == "tools.md":
        server = start()
        server.call_then_answer("weather", {"city": "Oslo"}, "foggy")
        yield server
    else:
        is_json = page.name == "structured-output.md"
        smollm2.say('{"name": "Paris", "is_capital": true}' if is_json else "Hello!")
        yield smollm2


class Reader(ExitStack):
    """Runs blocks in the current folder, and stops the servers that they start."""

    def __init__(self, folder, server):
        super().__init__()
        self._folder, self._server = folder, server
        self._env = manual.environment()
        self._printed = ""

    def follow(self, block):
        if block.language == "text":
            shown, printed = (" ".join(text.split()) for text in (block.code, self._printed))
            assert shown in printed, f"{block.name} is not in this output:\n{self._printed}"
            return
        code = self._with_stand_ins(block.code)
        if block.language == "python":
            assert not re.search(r"(Client|Admin)\((\)|\w+=)", code), "spell out the address"
            self._printed = manual.run_python(code, self._folder, self._env)
            return
        assert block.language == "sh", f"no test runs {block.name}; see docs/contributing.md"
        self._env["TOKENWIRE_TARGET"] = self._server.target
        self._printed, servers = manual.run_shell(code, self._folder, self._env)
        for words in servers:
            self._start([STAND_INS.get(word, word) for word in words])

    def _with_stand_ins(self, code):
        addresses = {"localhost:50051": self._server.target}
        addresses["localhost:8000"] = self._server.url.partition("://")[2]
        for old, new in (STAND_INS | addresses).items():
            code = re.sub(rf"(?<!\w){re.escape(old)}", new, code)
        assert "localhost" not in code, "the test has no server at this address"
        return code

    def _start(self, words):
        if words[0] == "serve":
            self.close()
        command = (*words, "--http-port", 0)
        started = Tokenwire(*command, env={"PYTHONPATH": str(ROOT)}, program=SCRIPTED)
        self.enter_context(started)
        if words[0] == "serve":
            self._server = started
        else:
            started.wait_until(lambda: started.status() == 200, "the gateway to be ready", 30)


def to_run(page):
    return [block for block in blocks_of(page) if block.name not in LISTED]


def case(page):
    needs_programs = any("curl " in block.code for block in to_run(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.programs] * needs_programs)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if to_run(page)])
def test_the_examples_on_a_page_work(page, server, monkeypatch):
    monkeypatch.chdir(folder := files.new_folder(files_for(page.name)))
    with Reader(folder, server) as reader:
        for block in to_run(page):
            reader.follow(block)


@pytest.mark.parametrize("name", PARSED_ONLY)
def test_a_server_that_is_not_started_has_a_valid_command_line(name):
    for words in manual.serve_lines(name):
        settings, line = parsed(*words)
        assert settings.model == words[0]
        # An unknown flag would pass for vLLM's, so only pages about its engine may have any.
        assert not line.engine_flags or name.startswith(
            ("from-vllm.md", "parallelism.md", "training.md")
        )


@pytest.mark.parametrize("name", LISTED)
def test_a_listed_name_excuses_exactly_one_block(name):
    assert manual.example(name)
    if name in RUN_ELSEWHERE:
        assert f'"{name}"' in (ROOT / RUN_ELSEWHERE[name]).read_text()
