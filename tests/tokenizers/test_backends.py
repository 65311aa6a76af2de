"""What is particular to one backend."""

import json

import pytest
import tokenizers
from hypothesis import given

from tests.support import backends, files
from tests.support.examples import TEXTS, texts, user
from tests.support.files import new_folder, small_tokenizer
from tests.support.prompts import prompt_ids, spelled
from tests.support.server import load
from tests.tokenizers.test_contract import PLAIN, whole
from tokenwire import InvalidRequestError
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.backends.tiktoken import PATTERNS
from tokenwire_server.tokenizers.base import TokenizerSource
from tokenwire_server.tokenizers.registry import detect_backend, load_tokenizer

PARSED = {"add_special": False, "parse_special": True}


def huggingface(core, config=None, **more):
    content = {"tokenizer.json": core.to_str(), "tokenizer_config.json": config or {}, **more}
    return load_tokenizer("huggingface", TokenizerSource(new_folder(content)))


def test_saved_truncation_and_padding_are_cleared():
    core = small_tokenizer()
    expected = {count: core.encode("the " * count).ids for count in (3, 50)}
    core.enable_truncation(8)
    core.enable_padding(length=32)
    tokenizer = huggingface(core)
    assert {count: tokenizer.encode("the " * count, **PARSED) for count in (3, 50)} == expected


def test_the_file_decides_whatever_class_the_config_names():
    core = small_tokenizer()
    tokenizer = huggingface(core, {"tokenizer_class": "LlamaTokenizerFast"})
    assert [tokenizer.encode(t, **PARSED) for t in TEXTS] == [core.encode(t).ids for t in TEXTS]


def test_tokens_declared_only_in_the_config_are_known():
    size = files.SMALL_VOCABULARY
    declared = {
        str(size): {"content": "<|end|>", "special": True},
        str(size + 1): {"content": "<think>", "special": False},
    }
    tokenizer = huggingface(
        small_tokenizer(), {"added_tokens_decoder": declared, "eos_token": {"content": "<|end|>"}}
    )
    assert tokenizer.encode("<think><|end|>", **PARSED) == [size + 1, size]
    assert tokenizer.eos_token_id == size
    assert whole(tokenizer, [size + 1, size], skip_special=True) == "<think>"


def test_a_config_that_disagrees_on_an_id_stops_start_up():
    config = {"added_tokens_decoder": {"9999": {"content": "<|end|>", "special": True}}}
    with pytest.raises(StartupError, match=r"tokenizer_config.json gives '<\|end\|>' the id 9999"):
        huggingface(small_tokenizer(), config)


def test_a_decoder_that_depends_on_neighbours_goes_through_the_library():
    vocabulary = {"lo": 0, "w</w>": 1, "er</w>": 2, "w": 3}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], end_of_word_suffix="</w>"))
    core.decoder = tokenizers.decoders.BPEDecoder()
    assert whole(huggingface(core), [0, 1, 0, 3, 2]) == core.decode([0, 1, 0, 3, 2]) == "low lower"


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
@given(texts)
def test_the_fast_encoder_is_in_use_and_equals_the_reference(name, text):
    backend = backends.backend(name)
    marked = f"{text}<|endoftext|>{text}"
    assert backend.tokenizer.fast_encoder.encode(marked, False) == backend.encode(marked)


def test_invalid_bytes_never_rewrite_text_that_was_sent():
    tokenizer = backends.backend(files.MISTRAL_V3.name).tokenizer
    ids = {tokenizer.spelling(i): i for i in range(tokenizer.vocab_size)}
    decoder = tokenizer.decoder(skip_special=True)
    pushed = [decoder.push(ids[piece]) for piece in ("<0x0A>", "<0xE2>", "▁word")]
    assert pushed == ["\n", "", "\ufffd word"]


def test_the_added_leading_space_is_dropped_only_at_a_true_start():
    backend = backends.backend(files.MISTRAL_V3.name)
    rest = backend.encode("x + y")
    assert whole(backend.tokenizer, rest) == "x + y"
    assert whole(backend.tokenizer, rest, context=backend.encode("return")) == " x + y"


@pytest.mark.parametrize("name", ["tekken_240718.json", "tiktoken-megatron"])
def test_a_run_that_breaks_the_splitter_is_refused(name):
    backend = backends.backend(name)
    with pytest.raises(InvalidRequestError, match="run of like characters"):
        backend.tokenizer.encode(" " * 1_200_000 + "x", **PLAIN)
    assert backend.tokenizer.encode("x", **PLAIN) == backend.encode("x")


@pytest.mark.parametrize("options", [{}, {"pattern": "cl100"}])
def test_a_tiktoken_pattern_is_never_guessed(options):
    path = new_folder({"a.tiktoken": "YQ== 0\n"}) / "a.tiktoken"
    with pytest.raises(StartupError, match="--tokenizer-option with one of pattern=gpt2"):
        load_tokenizer("tiktoken", TokenizerSource(path, options))


@pytest.mark.parametrize(("name", "encoding"), [("cl100k", "cl100k_base"), ("o200k", "o200k_base")])
def test_named_patterns_are_tiktokens_own(name, encoding, monkeypatch):
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    assert PATTERNS[name] == getattr(openai_public, encoding)()["pat_str"]


def test_null_reads_and_writes_integers():
    tokenizer = load_tokenizer("null", TokenizerSource(new_folder(), model_vocab_size=100))
    assert tokenizer.encode(" 7\n42  0", add_special=True, parse_special=True) == [7, 42, 0]
    assert tokenizer.spans(" 7\n42", **PLAIN) == [(1, 2), (3, 5)]
    assert whole(tokenizer, [7, 42]) == "7 42"
    assert whole(tokenizer, [42], context=[7]) == " 42"
    for text, problem in (("7 x", "word 1 is 'x'"), ("100", "the highest id is 99")):
        with pytest.raises(InvalidRequestError, match=problem):
            tokenizer.encode(text, **PLAIN)


@pytest.mark.parametrize(
    ("names", "prefer_mistral", "expected"),
    [
        (["tokenizer.json", "tekken.json"], True, "mistral"),
        (["tokenizer.json", "tekken.json"], False, "huggingface"),
        (["tokenizer.json", "tokenizer.model"], False, "huggingface"),
        (["tokenizer.model.v3"], False, "mistral"),
        (["spiece.model"], False, "sentencepiece"),
        (["qwen.tiktoken"], False, "tiktoken"),
    ],
)
def test_the_backend_follows_from_the_files(names, prefer_mistral, expected):
    assert detect_backend(new_folder(dict.fromkeys(names, "")), prefer_mistral)[0] == expected


@pytest.mark.parametrize(
    ("backend", "options", "problem"),
    [
        ("bpe", {}, "must be auto or one of huggingface, mistral"),
        ("byte", {"pattern": "gpt2"}, "has no --tokenizer-option pattern"),
        ("byte", {"special_tokens": json.dumps({"<s>": 5})}, "from 256 upwards"),
        ("byte", {"bos_token": "<s>"}, """'special_tokens=\\["<s>"\\]'"""),
        ("huggingface", {}, "has no tokenizer.json"),
        ("mistral", {}, "has no tekken.json"),
        ("sentencepiece", {}, "has no tokenizer.model"),
    ],
)
def test_a_backend_that_cannot_load_says_why(backend, options, problem):
    with pytest.raises(StartupError, match=problem):
        load_tokenizer(backend, TokenizerSource(new_folder(), options))


def test_a_rank_file_takes_its_control_tokens_from_the_config():
    model, first = load(backends.kimi_folder()), len(backends.gpt2_rank_file()[1])
    tokenizer, text = model.tokenizer, "[BOS]<|im_end|><|tool_call_begin|>[PAD]"
    ids = tokenizer.encode(text, add_special=True, parse_special=True)
    assert ids == [first, first + 2, first + 6, first + 255]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (first, first + 1)
    assert (whole(tokenizer, ids), whole(tokenizer, ids, True)) == (text, "<|tool_call_begin|>")
    prompt = prompt_ids(model, [user(text)])
    assert [i - first for i in prompt if i >= first] == [3, 5, 2, 4, 5]
    assert text in spelled(model, prompt)


def test_a_config_that_gives_a_ranks_id_to_a_control_token_stops_start_up():
    folder = new_folder(files.kimi_files(backends.gpt2_rank_file()[0], 1000))
    with pytest.raises(StartupError, match=r"gives '\[BOS\]' the id 1000"):
        load_tokenizer("tiktoken", TokenizerSource(folder))
