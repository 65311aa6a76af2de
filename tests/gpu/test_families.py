"""Kinds of model and of decoding that have kernels of their own."""

import json
from functools import partial

import numpy as np
import pytest

from harness.processes import MINILM, wait_for
from tests.gpu.models import mistral_without_weights, random_model
from tests.gpu.servers import (
    QUICK,
    answers,
    assert_forced_calls_are_valid,
    assert_same_answers,
    chat,
    ours,
    pair,
    picture_chats,
    theirs,
    together,
    update_under_streams,
)
from tests.support import checkpoints, vision_families
from tests.support.commands import is_alive
from tests.support.examples import user
from tests.support.pictures import data_url, png, url_part
from tests.support.retrieval import TEXTS, recorded
from tokenwire import Client

pytestmark = pytest.mark.kernels
HALF = ("--dtype", "bfloat16", *QUICK)
NO_WEIGHTS = ("--load-format", "dummy", "--max-model-len", 8192, *HALF)
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


def test_a_vision_model_in_mistrals_format():
    with pair(checkpoints.tiny_pixtral(), *HALF) as (server, peer):
        assert_same_answers(server, peer)
        assert_same_answers(server, peer, picture_chats())
        processes = server.tree()
        server.popen.kill()
        wait_for(lambda: not any(map(is_alive, processes)), "the engine of a killed server to end")


def test_qwens_images_on_two_workers_and_through_an_update():
    folder, _ = vision_families.made("qwen2_5_vl")
    starters = partial(ours, folder, *HALF, "--workers", 2), partial(theirs, folder, *HALF)
    with together(*starters) as (server, peer):
        assert_same_answers(server, peer, picture_chats())
        update_under_streams(server, folder, picture_chats())
        assert_same_answers(server, peer, picture_chats(), cache_salt="unused before")


def test_the_layout_of_mistral_large_3():
    with pair(mistral_without_weights("large 3"), *NO_WEIGHTS) as (server, peer):
        seeded = {"temperature": 1, "seed": 3}  # Dummy weights give every prompt the same logits.
        assert answers(server, **seeded) == answers(peer, **seeded)
        assert_forced_calls_are_valid(server)


def test_the_layout_of_mistral_small_with_a_full_size_image():
    with ours(mistral_without_weights("small 3.2"), *NO_WEIGHTS) as server:
        assert_forced_calls_are_valid(server)
        reply = chat(server, [user([url_part(data_url(png(1540, 1120)))])], max_tokens=4)
        assert reply["usage"]["prompt_tokens"] > 55 * 40  # A token stands for 28 by 28 pixels.


@pytest.mark.parametrize(
    ("template", "eos"),
    [("qwen3_6", "<|im_end|>"), ("deepseekv4_1_flash", "<｜end▁of▁sentence｜>")],
)
def test_grammars_survive_a_drafts_rollbacks(template, eos):
    model = random_model(template=template, eos=eos)
    with ours(model, *QUICK, "--speculative-config", json.dumps(NGRAMS)) as server:
        assert_forced_calls_are_valid(server)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_embeddings_are_those_of_sentence_transformers():
    with ours(MINILM, "-cc.mode=0") as server, Client(server.target) as llm:
        vectors = np.array(llm.embed(TEXTS, truncate=True))
    assert abs(vectors - recorded(MINILM)).max() < 5e-3  # The GPU computes in half precision.
