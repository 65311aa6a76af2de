"""A value arrives as it was typed, a blank one stops start-up, and no error shows a secret."""

from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import parsed
from tokenwire_server.app.settings import ServeSettings, flag_of, variable_of
from tokenwire_server.cli.commands import run

FLAGS = [flag_of(field.name) for field in fields(ServeSettings) if field.name != "model"]
SECRET = "sk-abc"


@pytest.fixture
def config(tmp_path):
    def config(text):
        (path := tmp_path / "serve.yaml").write_text(text)
        return "m", "--config", str(path)

    return config


def refusal(*words, command="serve"):
    with pytest.raises(SystemExit) as end:
        run([command, *words])
    assert isinstance(end.value.code, str)
    return end.value.code


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    for command in ("serve", "gateway"):
        monkeypatch.setattr(f"tokenwire_server.cli.servers.{command}", lambda *_: None)


@pytest.mark.parametrize("blank", ["", " ~", ' ""', ' " "', " []", "\n  -", "\n  - a\n  -"])
@pytest.mark.parametrize("name", ["admin-key", "api-key"])
def test_a_key_that_failed_to_load_is_no_key(config, name, blank):
    assert f"line 2: {name} is empty" in refusal(*config(f"port: 9\n{name}:{blank}\n"))


@pytest.mark.parametrize("flag", [*FLAGS, "--ssl-certfile", "--quantization", "--hf-overrides.a"])
def test_no_option_may_be_blank_in_a_file(config, flag):
    assert f"line 1: {flag[2:]} " in refusal(*config(f"{flag[2:]}:\n"))


@pytest.mark.parametrize("flag", FLAGS)
def test_no_variable_may_be_blank(monkeypatch, flag):
    monkeypatch.setenv(variable := variable_of(flag), "")
    assert f"{variable} is set but empty" in refusal("m")


def test_a_blank_variable_that_a_flag_replaces_is_harmless(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_API_KEY", "")
    assert parsed("m", "--api-key", "k")[0].api_key == ["k"]


@pytest.mark.parametrize(
    "flag", ["--tls-cert", "--tls-client-ca", "--api-key-file", "--admin-key", "--hf-token"]
)
def test_no_flag_may_be_blank(flag):
    assert f"{flag} is empty" in refusal("m", flag, "")


def test_the_gateway_takes_no_blank_either(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_TLS_CERT", "")
    assert "TOKENWIRE_TLS_CERT is set but empty" in refusal(command="gateway")


@pytest.mark.parametrize("flag", ["--admin-key", "--api-key"])
@pytest.mark.parametrize(
    "following", ["--enforce-eager", "--port=9", "-O3", "-ep", "-tp 2", "-tp=2", "-cc.mode=3"]
)
def test_the_flag_after_a_missing_key_does_not_become_the_key(flag, following):
    assert f"{flag} needs a value" in refusal("m", flag, *following.split())


@pytest.mark.parametrize("key", ["-k", "-tpX9", "-n7_Q", "--Xy3"])
def test_a_random_key_may_start_with_a_dash(key):
    assert parsed("m", "--admin-key", key)[0].admin_key == [key]


@given(
    st.sampled_from(["0123456", "3.10", "1e3", "0x1F", "1_000", "12:30", "no", "2024-13-45", "-k"])
    | st.from_regex(r"[0-9][0-9a-f.+_-]{0,12}", fullmatch=True)
)
def test_text_arrives_as_it_was_typed(config, text):
    lines = [f"api-key: [a, {text}]", f"revision: {text}", f"served-model-name: {text}"]
    lines += [f"lora-modules: [{{name: {text}, path: {text}}}]"]
    settings, _ = parsed(*config("\n".join(lines)))
    assert (settings.api_key, settings.revision, settings.names) == (["a", text], text, [text])
    assert settings.adapters == [(text, text)]


def test_the_engine_gets_text_as_it_was_typed_too(config):
    _, line = parsed(*config("code-revision: 0123456\nignore-patterns: []\n"))
    assert line.engine_flags == ["--code-revision", "0123456"]


@pytest.mark.parametrize(
    "entry",
    [
        *(f"api-key: {mark}{SECRET}" for mark in ("@", '"', "'", "*", "%", "`", "!x ", "\x01")),
        *(f"api-key: {{{SECRET}}}", f"api-key: {SECRET}: x", f"hf-token: [{SECRET}, b]"),
        *(f"headless: {SECRET}", "admin-key: false", "config: other.yaml"),
    ],
)
def test_an_error_gives_the_lines_number_and_not_its_text(config, entry):
    problem = refusal(*config(f"port: 9\n{entry}\nhost: localhost\n"))
    assert "serve.yaml, line 2: " in problem
    assert SECRET not in problem


def test_a_file_that_is_no_mapping_is_named(config):
    assert "serve.yaml must have a line such as" in refusal(*config("- port"))
