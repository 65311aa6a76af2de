import json
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import save

from harness.processes import SMOLLM2, Tokenwire
from tests.support import files
from tests.support.examples import user
from tests.support.files import new_folder
from tests.support.prompts import prompt_ids
from tests.support.server import load
from tokenwire_server.app.loading.loader import load_model
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import CheckpointFormat, resolve, sources
from tokenwire_server.checkpoint.formats import small_files_of
from tokenwire_server.checkpoint.sources import Repository
from tokenwire_server.startup import StartupError

WEIGHTS = save({"w": np.zeros(64, np.float32)})
PARAMS = {"dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 5000, "max_position_embeddings": 99}


def native(**changes):
    entries = {"params.json": PARAMS, "tekken.json": files.tekken_file(13)}
    return {**entries, "consolidated.safetensors": WEIGHTS} | changes


def hugging_face():
    entries = {path.name: path for path in files.qwen_folder().iterdir()}
    config = {"vocab_size": 5000, "max_position_embeddings": 77}
    return {**entries, "config.json": config, "model.safetensors": WEIGHTS}


def without(content, *names):
    return {name: value for name, value in content.items() if name not in names}


@pytest.mark.parametrize(
    ("content", "expected", "context"),
    [
        (native, "mistral", 99),
        (hugging_face, "huggingface", 77),
        (lambda: native() | hugging_face(), "mistral", 99),
        (lambda: without(native(), "consolidated.safetensors") | hugging_face(), "huggingface", 77),
    ],
)
def test_config_weights_and_tokenizer_are_decided_together(content, expected, context):
    folder = new_folder(content())
    found, model = resolve(str(folder)), load(folder).description
    assert found.format == model.checkpoint_format == model.tokenizer.backend == expected
    assert found.context_length == model.context_length == context
    assert found.reason == model.checkpoint_format_reason
    assert [path.name for path in found.weights] == [found.format.weights_file]
    assert not (found.folder / found.format.other.weights_file).exists()


def test_the_format_of_a_dual_folder_can_be_chosen():
    model = load(new_folder(native() | hugging_face()), checkpoint_format="huggingface").description
    assert (model.tokenizer.backend, model.context_length) == ("huggingface", 77)


def test_only_the_chosen_formats_files_are_fetched():
    names = [*native(), *hugging_face()]
    assert small_files_of(names, CheckpointFormat.MISTRAL) == {
        "params.json",
        "config.json",
        "tekken.json",
    }
    assert not small_files_of(names, CheckpointFormat.HUGGINGFACE) & {"params.json", "tekken.json"}


def test_the_tokenizer_alone_downloads_no_weights(tmp_path):
    with Tokenwire("serve", SMOLLM2, "--engine", "none", env={"HF_HOME": tmp_path}) as server:
        libraries = [part.path for part in server.tree()[0].memory_maps()]
    downloaded = {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")}
    assert "tokenizer.json" in downloaded
    assert "model.safetensors" not in downloaded
    assert not any("/torch/" in path for path in libraries)


def test_shards_are_found_by_their_index_or_their_names():
    shards = {f"consolidated-0000{n}-of-00002.safetensors": WEIGHTS for n in (1, 2)}
    content = without(native(), "consolidated.safetensors") | shards
    index = {"consolidated.safetensors.index.json": {"weight_map": dict(enumerate(shards))}}
    for extra in ({}, index):
        assert [path.name for path in resolve(str(new_folder(content | extra))).weights] == [
            *shards
        ]
        with pytest.raises(StartupError, match=r"has no consolidated-00002-of-00002.safetensors"):
            resolve(str(new_folder(without(content, max(shards)) | extra)))


def test_the_context_length_has_two_names_and_a_guess_is_logged(caplog):
    params = without(PARAMS, "max_position_embeddings")
    stated = new_folder(native(**{"params.json": params | {"max_seq_len": 200_000}}))
    assert resolve(str(stated)).context_length == 200_000
    assert "assuming" not in caplog.text
    assert resolve(str(new_folder(native(**{"params.json": params})))).context_length == 128_000
    assert "assuming 128000" in caplog.text


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"consolidated.safetensors": None}, "no consolidated.safetensors.*--engine none"),
        ({"params.json": None}, "has no params.json"),
        ({"tekken.json": None}, "has no tokenizer.json, tekken.json"),
        ({"params.json": '{"dim": 8,}'}, r"params.json is not valid JSON.*line 1, column 11"),
        ({"params.json": "[]"}, "params.json must hold a JSON object"),
        ({"params.json": PARAMS | {"dim": "8"}}, "dim must be a number"),
        ({"params.json": without(PARAMS, "n_heads")}, "params.json lacks n_heads"),
        ({"params.json": PARAMS | {"moe": {"num_experts": 8}}}, "has moe.*--engine vllm"),
        ({"tekken.json": "{"}, "tekken.json is not valid JSON"),
        ({"consolidated.safetensors": WEIGHTS[:-9]}, r"safetensors has \d+ of its \d+ bytes"),
        ({"consolidated.safetensors": "version https://git-lfs.github.com/"}, "git lfs pull"),
    ],
)
def test_a_broken_folder_stops_start_up_and_names_the_file(change, problem):
    content = {name: value for name, value in native(**change).items() if value is not None}
    with pytest.raises(StartupError, match=problem):
        load_model(ServeSettings(model=str(new_folder(content)), engine="torch"), [])


def test_a_params_json_that_is_no_file_is_not_a_mistral_checkpoint():
    folder = new_folder(without(native(), "params.json"))
    (folder / "params.json").mkdir()
    with pytest.raises(StartupError, match=r"params.json is a folder, not a file"):
        resolve(str(folder))


def test_eos_ids_written_with_a_point_count_and_as_text_are_refused():
    def eos_ids(value):
        content = hugging_face() | {"generation_config.json": {"eos_token_id": value}}
        return resolve(str(new_folder(content))).eos_token_ids

    assert eos_ids([7.0, 9]) == {7, 9}
    with pytest.raises(
        StartupError, match=r"generation_config.json: eos_token_id must be a number"
    ):
        eos_ids("7")


def test_the_other_format_is_offered_when_it_is_complete():
    with pytest.raises(StartupError, match="use --checkpoint-format mistral"):
        resolve(str(new_folder(native())), format=CheckpointFormat.HUGGINGFACE)


@pytest.mark.parametrize("content", [native, hugging_face])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_in_a_folder_with_spaces_work(content, encoding, tmp_path):
    clean, saved = new_folder(content()), tmp_path / "My Models (new)"
    saved.mkdir()
    for path in clean.iterdir():
        if path.suffix == ".safetensors":
            os.link(path, saved / path.name)
        else:
            text = path.read_text()
            text = json.dumps(json.loads(text), indent=1) if path.suffix == ".json" else text
            (saved / path.name).write_text(text, encoding=encoding, newline="\r\n")
    assert load(saved).description == load(clean).description
    assert prompt_ids(load(saved), [user("a\r\nb")]) == prompt_ids(load(clean), [user("a\r\nb")])


@pytest.mark.parametrize("nested", [False, True])
def test_params_without_a_length_take_the_one_in_config_json(nested):
    stated = {"max_position_embeddings": 32768}
    content = native(**{"params.json": without(PARAMS, "max_position_embeddings")})
    content["config.json"] = {"text_config": stated} if nested else stated
    assert resolve(str(new_folder(content))).context_length == 32768


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("content", [native, hugging_face, lambda: native() | hugging_face()])
def test_the_files_that_were_downloaded_are_read_the_same_offline(content, weights, tmp_path):
    """Without the hub, all that is known of a repository is the files in its cache."""
    published = new_folder(content() | {"generation_config.json": {"temperature": 0.15}})

    def download(repository, name, revision):
        return shutil.copy(published / name, tmp_path)

    repository = Repository("some/model", "0" * 40, [path.name for path in published.iterdir()])
    with (
        patch("huggingface_hub.hf_hub_download", download),
        patch.object(sources, "_open_repository", return_value=repository),
    ):
        online = resolve("some/model", weights=weights)
    offline = resolve(str(tmp_path), weights=weights)
    assert offline.generation_config == online.generation_config == {"temperature": 0.15}
    assert (offline.format, offline.config) == (online.format, online.config)
