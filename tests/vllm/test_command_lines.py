"""Our reading of `vllm serve` command lines, against vLLM's own parser."""

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.commands import parsed
from tests.support.manual import PARSED_ONLY, serve_lines
from tests.support.vllm_lines import LINES
from tokenwire_server.app.loading.checks import check_options
from tokenwire_server.app.loading.vllm_setup import read_engine_flags
from tokenwire_server.cli import serve_words, vllm_flags
from tokenwire_server.formats import registry

SERVE = make_arg_parser(FlexibleArgumentParser())
ENGINE = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
FORMATS = {"tokenizer_mode", "config_format", "load_format"}


@pytest.mark.parametrize("name", LINES)
def test_a_published_line_means_what_it_does_to_vllm(name):
    settings, line = parsed(*LINES[name])
    check_options(settings, line.engine_flags)
    theirs, defaults = vars(SERVE.parse_args(LINES[name])), vars(ENGINE.parse_args([]))
    ours = read_engine_flags(line.engine_flags)
    ours |= {name: getattr(settings, name) for name in ("served_model_name", "max_model_len")}
    ours["language_model_only"] = settings.text_only
    for field in defaults.keys() - FORMATS - {"reasoning_parser"}:
        assert ours.get(field, defaults[field]) == theirs[field], field
    assert (settings.model, settings.http_port) == (theirs["model_tag"], theirs["port"])
    assert settings.headless == theirs["headless"]
    assert settings.checkpoint_format == theirs["config_format"]
    assert settings.tool_call_parser == (theirs["tool_call_parser"] or "auto")
    assert settings.reasoning_parser == (theirs["reasoning_parser"] or "auto")


@pytest.mark.parametrize("name", PARSED_ONLY)
def test_vllm_takes_the_flags_in_the_manual(name):
    for words in serve_lines(name):
        settings, line = parsed(*words)
        check_options(settings, line.engine_flags)
        assert bool(read_engine_flags(line.engine_flags)) == bool(line.engine_flags)


def test_every_flag_of_vllms_front_end_is_accounted_for():
    actions = SERVE._option_string_actions
    front_end = actions.keys() - ENGINE._option_string_actions.keys()
    assert [flag for flag in front_end if serve_words.group([flag])[1][0].is_for_engine] == []
    assert vllm_flags.KNOWN - actions.keys() == set()
    assert {flag for flag in vllm_flags.KNOWN if actions[flag].nargs == 0} == vllm_flags.SWITCHES
    assert {flag for flag in actions if not flag.startswith("--")} == {*vllm_flags.ALL_SHORT}


@pytest.mark.parametrize("line", ["-tp 2 m", "--enforce-eager m -tp 2", "--api-key a b -tp 2 m"])
def test_the_model_may_follow_a_flag(line):
    settings, sorted_line = parsed(*line.split())
    assert settings.model == SERVE.parse_args(line.split()).model_tag == "m"
    assert read_engine_flags(sorted_line.engine_flags)["tensor_parallel_size"] == 2


def test_false_in_a_config_file_turns_off_either_kind_of_switch(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "enable-prefix-caching: false\ndisable-log-stats: false"
    )
    flags = parsed("m", "--config", path)[1].engine_flags
    assert read_engine_flags(flags) == {"enable_prefix_caching": False}


def test_the_names_that_we_take_for_our_parsers_are_vllms():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    assert registry._VLLM_THINKING_NAMES.keys() <= set(ReasoningParserManager.list_registered())
    for theirs, ours in registry._VLLM_TOOL_NAMES.items():
        same = "openai" if ours == "harmony" else ours  # vLLM has only its own name for that.
        assert ToolParserManager.get_tool_parser(theirs) is ToolParserManager.get_tool_parser(same)
