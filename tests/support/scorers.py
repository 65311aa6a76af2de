"""Tiny classifiers, reward models and prompted rerankers, with what their libraries give."""

from functools import cache

import torch
import transformers

from harness import hub
from tests.support import files
from tests.support.examples import assistant, user

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, funny film.",
    "Dull and far too long.",
    " naïve CAFÉ 北京 🦩\r\n\tx = 10 ",
    "",
]
CHATS = [
    [user("What is 2 + 2?"), assistant("It is 4.")],
    [user("What is 2 + 2?"), assistant("Nobody can know that, and I will not guess.")],
]
PAIR_TEMPLATE = """\
{%- macro said(role) -%}
{% for m in messages if m.role == role %}{{ m.content }}{% endfor %}
{%- endmacro -%}
<|im_start|>user
Say yes or no. {{ said("system") or "Does it fit?" }}
Asked: {{ said("query") }}
Found: {{ said("document") }}<|im_end|>
<|im_start|>assistant
"""
_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_SHAPE |= {"num_hidden_layers": 1, "initializer_range": 0.2, "max_position_embeddings": 128}


def sst2_folder():
    return hub.snapshot(SST2, ["*.json", "vocab.txt", "model.safetensors"])


@cache
def bert_classifier(**settings):
    """Like many older checkpoints, it has a vocab.txt and no tokenizer.json."""
    labels = dict(enumerate(["spam", "ham", "eggs"]))
    config = transformers.BertConfig(**_SHAPE, id2label=labels, **settings)
    torch.manual_seed(0)
    folder = files.new_folder({"vocab.txt": sst2_folder() / "vocab.txt"})
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def _qwen3(kind, template, pad="<|endoftext|>", **settings):
    core = files.small_tokenizer(
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["yes", "<think>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token=pad, chat_template=template
    )
    shape = {**_SHAPE, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 4032}
    config = transformers.Qwen3Config(**shape, pad_token_id=tokenizer.pad_token_id, **settings)
    torch.manual_seed(0)
    kind(config).save_pretrained(folder := files.new_folder())
    tokenizer.save_pretrained(folder)
    return folder


@cache
def reward_model(pad="<|im_end|>"):
    """As in many, a chat ends with the id that is also its padding."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    return _qwen3(transformers.Qwen3ForSequenceClassification, template, pad, num_labels=1)


@cache
def language_model(template=PAIR_TEMPLATE):
    return _qwen3(transformers.Qwen3ForCausalLM, template)


@cache
def scoring_decoder(template=PAIR_TEMPLATE):
    return _qwen3(transformers.Qwen3ForSequenceClassification, template, num_labels=1)


@torch.inference_mode()
def logits_of(folder, inputs, kind=transformers.AutoModelForSequenceClassification, **options):
    """transformers' output for each text or chat, run alone."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        kind.from_pretrained(folder),
    )
    encoded = [
        (tokenizer if isinstance(item, str) else tokenizer.apply_chat_template)(
            item, return_tensors="pt", **options
        )
        for item in inputs
    ]
    rows = [model(input_ids=each["input_ids"]).logits[0] for each in encoded]
    return torch.stack([row[-1] if row.dim() > 1 else row for row in rows])


def pair(query, document):
    return [{"role": "query", "content": query}, {"role": "document", "content": document}]


def chances_of_yes(folder, query, documents):
    pairs = [pair(query, document) for document in documents]
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["no", "yes"])
    logits = logits_of(folder, pairs, transformers.AutoModelForCausalLM)
    return logits[:, ids].softmax(-1)[:, 1].tolist()


def in_order(ranking):
    return [result.score for result in sorted(ranking, key=lambda result: result.index)]
