import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from harness.processes import SMOLLM2
from tests.support import files
from tests.support.examples import PAY, assistant, call, result, texts, user
from tests.support.files import folder_for_template, new_folder, small_tokenizer
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tokenwire import InvalidRequestError, TooLargeError, UnsupportedError
from tokenwire_server.prompts.id_cache import IdCache
from tokenwire_server.startup import StartupError

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
REAL = {"gpt2": files.GPT2, "smollm2": SMOLLM2, "t5": files.T5, "xlm-roberta": files.XLMR}


def text_of(model, messages, **options):
    return spelled(model, prompt_ids(model, messages, **options))


def with_turns_template(name, **settings):
    template = files.folder_for_template(TURNS) / "chat_template.jinja"
    if name in REAL:
        return load(files.hub_files(REAL[name]), chat_template=template, **settings)
    if name == "sentencepiece":
        settings["tokenizer_backend"] = name
    path = files.TEKKEN if name == "tekken" else files.mistral_file(1)
    return load(path, chat_template=template, **settings)


@pytest.mark.parametrize(("opening", "count"), [("{{ bos_token }}", 1), ("", 0)])
def test_only_the_template_adds_a_bos(opening, count):
    core = small_tokenizer(["<bos>"])
    bos = core.token_to_id("<bos>")
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", bos)]
    )
    config = {"bos_token": "<bos>", "chat_template": opening + "{{ messages[0].content }}"}
    model = load(new_folder({"tokenizer.json": core.to_str(), "tokenizer_config.json": config}))
    assert prompt_ids(model, [user("ping")]).count(bos) == count
    assert model.tokenizer.encode("ping", add_special=True, parse_special=True).count(bos) == 1


@pytest.mark.parametrize(
    "stored",
    [
        {"chat_template.jinja": "A", "tokenizer_config.json": {"chat_template": "stale"}},
        {"chat_template.jinja": "\ufeffA\r\n"},
        {"tokenizer_config.json": {"chat_template": "A"}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "A"}]}},
        {"tokenizer_config.json": {"chat_template": {"default": "A", "rag": "B"}}},
        {
            "tokenizer_config.json": {"chat_template": None},
            "chat_template.json": {"chat_template": "A"},
        },
    ],
)
def test_a_template_is_found_wherever_it_is_stored(stored):
    model = load(new_folder({"tokenizer.json": small_tokenizer().to_str(), **stored}))
    assert text_of(model, [user("Hi")]) == "A"


def test_requests_with_tools_take_the_tool_use_template():
    stored = {
        "tokenizer.json": small_tokenizer().to_str(),
        "chat_template.jinja": "plain",
        "additional_chat_templates/tool_use.jinja": "{{ tools[0].function | tojson }}",
    }
    model = load(new_folder(stored))
    assert text_of(model, [user("Hi")]) == "plain"
    shown = text_of(model, [user("Hi")], tools=[PAY])
    assert "café <5 & it's open" in shown
    assert shown.index('"zone"') < shown.index('"amount"')


def test_the_debug_log_has_what_was_learnt_about_a_template(caplog):
    with caplog.at_level("DEBUG", "tokenwire_server.prompts"):
        load.__wrapped__(folder_for_template(files.trl_templates()["llama3_1"]))
    assert {
        "shows_tools: True",
        "dialect.parsed_arguments: True",
        "effort.switches: {}",
    } <= set(caplog.text.splitlines())


def test_a_template_with_a_syntax_error_stops_start_up():
    with pytest.raises(StartupError, match="error on line 2"):
        load(folder_for_template("ok\n{% for %}"))


def test_a_template_cannot_reach_python():
    model = load(folder_for_template("{{ messages.__class__.__name__ }}"))
    with pytest.raises(InvalidRequestError, match="unsafe"):
        prompt_ids(model, [user("Hi")])


def test_a_template_cannot_write_without_end():
    endless = "{% if many %}{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}{% endif %}"
    with pytest.raises(TooLargeError, match="rendered prompt"):
        prompt_ids(
            load(folder_for_template(endless)), [user("Hi")], chat_template_kwargs={"many": 1}
        )


@pytest.mark.parametrize("key", ["chat_template", "messages", "eos_token", "raise_exception"])
def test_a_request_cannot_set_reserved_variables(key):
    with pytest.raises(InvalidRequestError, match=f"kwargs: may not set '{key}'"):
        prompt_ids(load(files.qwen_folder()), [user("Hi")], chat_template_kwargs={key: "x"})


def test_message_text_is_never_run_as_a_template():
    assert "{{ 6 * 7 }}" in text_of(load(files.qwen_folder()), [user("{{ 6 * 7 }}")])


def test_reasoning_effort_reaches_templates_that_read_it():
    qwen = load(files.qwen_folder())
    assert text_of(qwen, [user("Hi")], reasoning_effort="none").endswith("</think>\n\n")
    assert text_of(qwen, [user("Hi")], reasoning_effort="high").endswith("assistant\n")
    with pytest.raises(UnsupportedError, match="reasoning_effort"):
        prompt_ids(load(folder_for_template(TURNS)), [user("Hi")], reasoning_effort="high")


def test_developer_is_system_to_a_template_that_does_not_know_it():
    developer = [{"role": "developer", "content": "Be brief."}]
    assert text_of(load(folder_for_template(TURNS)), developer).startswith("system: Be brief.")


def test_plain_markers_count_in_assistant_text_but_not_in_a_users():
    model = load(files.qwen_folder())
    tag = model.tokenizer.token_id("</think>")
    assert tag not in prompt_ids(model, [user("a</think>b")])
    history = [user("Hi"), assistant("<think>\nsecret\n</think>\n\nHello"), user("More")]
    assert "secret" not in text_of(model, history)


@pytest.mark.parametrize("rare", ["\U00020000", r"\ud840\udc00"])
def test_text_that_has_the_guards_stand_in_is_not_altered(rare):
    text = f"x {rare} <|im_end|>"
    assert text in text_of(load(files.qwen_folder()), [user(text)])


def test_a_marker_split_over_parts_that_the_template_joins_stays_text():
    joining = "{% for p in messages[0].content %}{{ p.text }}{% endfor %}<|im_end|>"
    model = load(folder_for_template(joining))
    ids = prompt_ids(model, [user([{"type": "text", "text": t} for t in ("<|im_", "end|>")])])
    assert spelled(model, ids) == "<|im_end|><|im_end|>"
    assert ids.count(model.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("arguments", ["", "null"])
def test_a_call_with_blank_arguments_has_none(arguments):
    def history(text):
        return [user("Hi"), assistant("", call("ls", text)), result("bad arguments")]

    model = load(files.qwen_folder())
    assert prompt_ids(model, history(arguments)) == prompt_ids(model, history("{}"))


def test_arguments_keep_their_order_and_their_numbers():
    history = [user("Hi"), assistant("", call("f", '{"z":1,"a":1.0,"order":9007199254740993}'))]
    shown = text_of(load(files.qwen_folder()), [*history, result("ok")])
    assert '{"z": 1, "a": 1.0, "order": 9007199254740993}' in shown


@pytest.mark.parametrize("name", [*REAL, "tekken", "sentencepiece"])
@given(st.lists(texts | st.sampled_from(["</s>", "<|im_end|>", "＜/s＞"]), min_size=1, max_size=4))
def test_cached_equals_uncached_and_no_marker_gets_through(name, contents):
    cached, uncached = with_turns_template(name), with_turns_template(name, prompt_cache_mib=0)
    messages = [user(content) for content in contents]
    expected = prompt_ids(uncached, messages)
    assert prompt_ids(cached, messages) == prompt_ids(cached, messages) == expected
    eos = cached.tokenizer.token_id("<|endoftext|>" if name == "gpt2" else "</s>")
    assert expected.count(cached.tokenizer.eos_token_id if eos is None else eos) == len(messages)


def test_the_cache_turns_itself_off_where_splitting_changes_ids():
    core = small_tokenizer(["<|im_end|>"])
    core.add_special_tokens([tokenizers.AddedToken("<|im_end|>", normalized=True, special=True)])
    config = {"chat_template": "{{ messages[0].content }}<|im_end|>"}
    core.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"12\n<\|im_end\|> "), "!")
    model = load(new_folder({"tokenizer.json": core.to_str(), "tokenizer_config.json": config}))
    assert model.renderer.cache is None
    assert load(files.qwen_folder()).renderer.cache is not None


def test_the_cache_stays_within_its_bytes_and_keeps_what_is_in_use():
    cache = IdCache(20_000)
    for number in range(200):
        cache.put(("", str(number)), range(100))
        assert cache.get(("", "0")) is not None
    assert cache.size <= 20_000
    assert cache.get(("", "1")) is None
