"""A kind of model that is not served is refused by name, and never served in part."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tests.support import checkpoints, files
from tests.support.adapters import base_model
from tests.support.commands import refusal
from tests.support.server import load
from tokenwire_server.checkpoint.kinds import is_encoder
from tokenwire_server.startup import StartupError


def with_config_of(name):
    config = files.hub_files(name) / "config.json"
    return files.new_folder({"config.json": config, "model.safetensors": checkpoints.no_weights()})


def changed(tensors=None, **settings):
    content = {path.name: path for path in base_model().iterdir()}
    content["config.json"] = json.loads(content["config.json"].read_text()) | settings
    content["model.safetensors"] = save(load_file(content["model.safetensors"]) | (tensors or {}))
    return files.new_folder(content)


def load_on_torch(folder):
    model = load.__wrapped__(folder, engine="torch")
    model.engine.close()
    return model


@pytest.mark.parametrize("options", [(), ("--max-model-len", 448)])
def test_t5_is_refused_before_any_other_advice(options):
    line = refusal("serve", "google-t5/t5-small", "--engine", "torch", *options)
    assert "encoder-decoder model (T5ForConditionalGeneration)" in line


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dslim/bert-base-NER", "is a BertForTokenClassification"),
        ("facebook/wav2vec2-base-960h", "is a Wav2Vec2ForCTC"),
        ("google/vit-base-patch16-224", "is a ViTForImageClassification"),
    ],
)
def test_so_are_other_kinds(name, cause):
    with pytest.raises(StartupError, match=cause):
        load_on_torch(with_config_of(name))


def test_an_encoder_is_not_made_to_generate():
    content = {path.name: path for path in files.hub_files(files.XLMR).glob("*.json")}
    folder = files.new_folder(content | {"model.safetensors": checkpoints.no_weights()})
    with pytest.raises(StartupError, match="is an encoder, which cannot generate"):
        load_on_torch(folder)


@pytest.mark.parametrize(("kind", "encodes"), [("modernbert", True), ("modernbert-decoder", False)])
def test_a_decoder_that_is_named_after_bert_is_no_encoder(kind, encodes):
    from transformers import AutoConfig

    assert is_encoder(AutoConfig.for_model(kind).to_dict()) == encodes


def test_weights_that_would_go_unused_stop_start_up():
    with pytest.raises(StartupError, match=r"no place for 1 of .*encoder\.conv\.weight"):
        load_on_torch(changed({"model.encoder.conv.weight": np.zeros(1, "f4")}))


def test_layers_for_drafting_and_computed_tensors_may_go_unused():
    names = ("mtp.fc.weight", "model.layers.1.eh_proj.weight", "model.rotary_emb.inv_freq")
    names += ("gpt_neox.layers.0.attention.masked_bias", "transformer.h.0.attn.causal_mask")
    assert load_on_torch(changed(dict.fromkeys(names, np.zeros(1, "f4")))).task.name == "generate"
