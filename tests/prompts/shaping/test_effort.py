"""reasoning_effort reaches each template in the variables and values that its source reads."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import files
from tests.support.examples import user
from tests.support.prompts import prompt_ids, spelled, tokenize_chat
from tests.support.server import load
from tokenwire_server.chat.conversation import EFFORTS

HI = [user("Hi")]
WITH_THE_SETTING = [
    name for name, text in files.trl_templates().items() if "reasoning_effort" in text
]
assert len(WITH_THE_SETTING) > 20


def prompt(template, settings=(), **options):
    model = load(files.folder_for_template(template), **dict(settings))
    return spelled(model, prompt_ids(model, HI, **options))


def reference(template, **variables):
    variables |= {"bos_token": "<bos>", "eos_token": "<|im_end|>", "add_generation_prompt": True}
    return render_jinja_template([HI], chat_template=template, **variables)[0][0]


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("deepseekv3_v5", "none", {"thinking": False}),
        ("deepseekv4_1_flash", "none", {"thinking_mode": "chat"}),
        ("deepseekv4_1_flash", "xhigh", {"reasoning_effort": "max"}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("muse_spark", "max", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("glm5_2", "low", {"reasoning_effort": "high"}),
        ("glm5_3", "medium", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "minimal", {"reasoning_effort": "high"}),
        ("mistral_large_4", "none", {"reasoning_effort": "low"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_super", "medium", {}),
        ("nemotron_3_ultra", "low", {"medium_effort": True}),
    ],
)
def test_the_nearest_setting_is_used(name, effort, variables):
    template = files.trl_templates()[name]
    assert prompt(template, reasoning_effort=effort) == reference(template, **variables)


@pytest.mark.parametrize("name", WITH_THE_SETTING)
def test_no_template_that_has_the_setting_refuses_a_value(name):
    template = files.trl_templates()[name]
    assert len({prompt(template, reasoning_effort=effort) for effort in EFFORTS}) > 1


def test_a_default_that_the_template_does_not_name_is_kept():
    template = "{{ messages[0].content }}{% if reasoning_effort == 'max' %} Think hard.{% endif %}"
    assert prompt(template, reasoning_effort="low") == "Hi"
    assert prompt(template, reasoning_effort="max") == "Hi Think hard."


def test_the_request_overrides_the_operators_variable_and_its_own_variable_overrides_both():
    template = files.trl_templates()["deepseekv3_v5"]
    settings = {"default_chat_template_kwargs": '{"thinking": true}'}
    on, off = (reference(template, thinking=value) for value in (True, False))
    assert on != off
    assert prompt(template, settings) == on
    assert prompt(template, settings, reasoning_effort="none") == off
    assert prompt(template, reasoning_effort="none", chat_template_kwargs={"thinking": True}) == on


@pytest.mark.parametrize(("name", "ignored"), [("deepseek_r1_distill", True), ("qwen2_5", False)])
def test_a_model_that_cannot_stop_thinking_says_that_it_ignores_none(name, ignored):
    model = load(files.folder_for_template(files.trl_templates()[name]))
    named = tokenize_chat(model, HI, reasoning_effort="none").ignored
    assert named == ["template_options.reasoning_effort"] * ignored
