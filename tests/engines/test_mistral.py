"""A Mistral-format checkpoint, with no flags."""

import json
import signal

import pytest

from harness.processes import wait_for
from tests.support import checkpoints, parity
from tests.support.commands import engine_core_of, is_alive, real_server
from tests.support.examples import result, tool, user
from tests.support.server import HI
from tokenwire import UnavailableError

RECORDED = parity.cases("tiny-mistral")


@pytest.fixture(scope="class")
def served(request, engine):
    with real_server(engine, checkpoints.tiny_mistral(), *request.cls.options) as server:
        yield server


@pytest.fixture(scope="class")
def answers(served):
    return parity.replay(served.url, RECORDED)


class Checks:
    @pytest.mark.parametrize("name", RECORDED)
    def test_the_answer_is_vllms(self, answers, name):
        assert answers[name] == parity.expected(RECORDED[name]["expect"])

    def test_the_format_and_the_real_context_length_are_reported(self, llm):
        model = llm.get_model()
        assert (model.checkpoint_format, model.context_length) == ("mistral", 2048)

    def test_a_schema_with_wide_characters_is_enforced_on_tekken(self, llm):
        words = {
            llm.parse(HI, {"enum": ["née", "東"]}, seed=n, temperature=2).parsed for n in range(12)
        }
        assert words <= {"née", "東"}

    def test_a_forced_call_goes_back_into_the_history(self, llm):
        tools = [tool("pick", word={"enum": ["née"]})]
        reply = llm.chat(HI, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=1)
        (made,) = reply.tool_calls
        assert json.loads(made.arguments) == {"word": "née"}
        history = [*HI, reply, result("ok", made.id), user("Go on.")]
        assert llm.chat(history, tools=tools, max_tokens=2).finish_reason == "length"


class TestOwnTokenizer(Checks):
    options = ()

    def test_a_signal_to_every_process_lets_a_stream_finish_and_leaves_no_child(
        self, engine, served, llm
    ):
        """As Ctrl-C and systemd send it."""
        tree, stream = served.tree(), llm.chat_stream(HI, max_tokens=100, ignore_eos=True)
        for number, _ in enumerate(stream):
            if not number:
                for process in tree:
                    process.send_signal(signal.SIGINT)
        assert stream.reply().usage.completion_tokens == 100
        assert served.popen.wait(60) == 0
        wait_for(lambda: not any(map(is_alive, tree)), "the children to end", seconds=10)
        if engine == "vllm":  # The server's own signal got through, so the engine could clean up.
            assert "EngineCore: trigger received signal=SIGTERM" in served.output


@pytest.mark.vllm_cpu
class TestVllmTokenizer(Checks):
    options = ("--use-vllm-tokenizer",)

    def test_a_killed_engine_fails_open_calls_and_ends_the_server(self, served, llm):
        core = engine_core_of(served)
        tree, chunks = served.tree(), iter(llm.chat_stream(HI, max_tokens=2000, ignore_eos=True))
        next(chunks)
        core.kill()
        with pytest.raises(UnavailableError):
            list(chunks)
        assert served.popen.wait(60) == 1
        wait_for(lambda: not any(map(is_alive, tree)), "the children to end", seconds=30)
