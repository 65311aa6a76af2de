"""Whatever sentence-transformers saves is served as it would run it, or is refused by name."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    XLMRobertaConfig,
)

from tests.support import files
from tests.support.retrieval import QUERY, TEXTS
from tests.support.server import load
from tokenwire import InvalidRequestError, UnsupportedError
from tokenwire_server import checkpoint
from tokenwire_server.startup import StartupError

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SHAPE |= {"num_hidden_layers": 1, "initializer_range": 0.3, "max_position_embeddings": 66}
PROMPTS = {"query": "Find [SEP] this: ", "passage": "text: "}


def backbone(kind=AutoModel, name=files.BERT, **settings):
    tokenizer = AutoTokenizer.from_pretrained(files.hub_files(name), model_max_length=64)
    config = BertConfig if name == files.BERT else XLMRobertaConfig
    torch.manual_seed(0)
    model = kind.from_config(config(vocab_size=len(tokenizer), **SHAPE | settings))
    model.save_pretrained(folder := files.new_folder())
    tokenizer.save_pretrained(folder)
    return str(folder)


def saved(mode="mean", after=(), config=None, **options):
    modules = [Transformer(backbone(**config or {})), Pooling(16, mode), *after]
    (model := SentenceTransformer(modules=modules, **options)).save(
        str(folder := files.new_folder())
    )
    return model, folder


@pytest.fixture
def serve(on_torch):
    return lambda folder, **settings: on_torch(folder, **settings).client


def assert_close(ours, theirs):
    assert np.array(ours) == pytest.approx(np.array(theirs), abs=1e-4)


@pytest.mark.parametrize("mode", Pooling.POOLING_MODES)
def test_each_kind_of_pooling(serve, mode):
    model, folder = saved(mode)
    assert_close(serve(folder).embed(TEXTS, truncate=True), model.encode(TEXTS))


def test_dense_layers_and_files_with_a_byte_order_mark(serve):
    model, folder = saved("cls", [Dense(16, 12), Dense(12, 8, False, None), Normalize()])
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    llm = serve(folder)
    assert llm.get_model().pooling.dimensions == 8
    assert_close(llm.embed(TEXTS, truncate=True), model.encode(TEXTS))
    # vLLM reads these files itself, and only as plain UTF-8.
    view = checkpoint.resolve(str(folder)).folder
    assert json.loads((view / "1_Pooling/config.json").read_text())["pooling_mode"] == "cls"


def test_the_models_own_prompts(serve):
    model, folder = saved(prompts=PROMPTS, default_prompt_name="query")
    llm, texts = serve(folder), TEXTS[:2]
    assert_close(llm.embed(texts), model.encode_query(texts))
    assert_close(
        llm.embed(texts, prompt_name="document"), model.encode(texts, prompt_name="passage")
    )
    assert_close(llm.embed(texts, prompt_name=""), model.encode(texts, prompt=""))
    with pytest.raises(UnsupportedError, match=r"prompt_name: 'code' .* has only .*query"):
        llm.embed(texts, prompt_name="code")


def test_vectors_are_shortened_to_the_sizes_that_were_trained(serve):
    model, folder = saved(after=[Normalize()], config={"matryoshka_dimensions": [4, 8]})
    llm, expected = (
        serve(folder),
        model.encode(TEXTS[:2], truncate_dim=4, normalize_embeddings=True),
    )
    assert_close(llm.embed(TEXTS[:2], dimensions=4), expected)
    with pytest.raises(InvalidRequestError, match="dimensions: must be one of 4, 8"):
        llm.embed(TEXTS[:2], dimensions=5)


@pytest.mark.parametrize("name", [files.BERT, files.XLMR])
def test_a_reranker_joins_a_pair_as_its_tokenizer_does(serve, name):
    model = CrossEncoder(backbone(AutoModelForSequenceClassification, name, num_labels=1))
    model.save(str(folder := files.new_folder()))
    texts = [TEXTS[0], *TEXTS[3:]]
    reply = sorted(serve(folder).rerank(QUERY, texts, truncate=True), key=lambda own: own.index)
    assert_close([own.score for own in reply], model.predict([(QUERY, text) for text in texts]))


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_reranker_gets_no_token_types_if_its_tokenizer_gives_none(serve):
    folder = Path(backbone(AutoModelForSequenceClassification, num_labels=1))
    edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    expected = CrossEncoder(str(folder)).predict([(QUERY, TEXTS[0])])
    assert_close([serve(folder).rerank(QUERY, TEXTS[:1])[0].score], expected)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "a chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"truncate_dim": 2}, "truncate_dim"),
        ("2_Dense/config.json", {"use_residual": True}, "more than a linear layer"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(serve, name, settings, cause):
    _, folder = saved(after=[Dense(16, 4)])
    edit(folder / name, **settings)
    with pytest.raises(StartupError, match=cause):
        serve(folder)


def test_what_would_give_wrong_numbers_stops_start_up(serve):
    def refusal(folder, **settings):
        with pytest.raises(StartupError) as error:
            serve(folder, **settings)
        return str(error.value)

    assert "pooling by cls and mean" in refusal(saved(("cls", "mean"))[1])
    assert "lists Transformer Pooling Normalize Dense" in refusal(
        saved(after=[Normalize(), Dense(16, 4)])[1]
    )
    _, folder = saved()
    assert "--clamp-max-tokens has no effect" in refusal(folder, clamp_max_tokens=True)
    (folder / "1_Pooling/config.json").unlink()
    assert "lacks 1_Pooling/config.json" in refusal(folder)
    assert load(folder).tokenizer.vocab_size == 30522


def test_a_module_with_code_of_its_own_is_refused_though_its_name_is_known(serve):
    _, folder = saved()
    modules = json.loads((folder / "modules.json").read_text())
    modules[0]["type"] = "custom_st.Transformer"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match=r"custom_st\.Transformer, which is not"):
        serve(folder)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_reranker_on_a_decoder_is_refused_though_its_tokenizer_joins_pairs(serve, kind):
    folder = Path(backbone(AutoModelForSequenceClassification, num_labels=1))
    config = AutoConfig.for_model(kind, **SHAPE, num_key_value_heads=2, num_labels=1)
    config.vocab_size = 30522
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    with pytest.raises(UnsupportedError, match="a reranker needs its prompt as --chat-template"):
        serve(folder).rerank(QUERY, TEXTS[:1])


def test_a_reranker_takes_no_template_that_it_would_ignore(serve):
    folder = Path(backbone(AutoModelForSequenceClassification, num_labels=1))
    with pytest.raises(StartupError, match="--chat-template does not show a query"):
        serve(folder, chat_template="{{ messages[0].content }}")
