"""Real vision models, with no flags."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from openai import OpenAI

from harness.processes import SMOLVLM
from tests.support import checkpoints, parity, vision_families
from tests.support.commands import real_server
from tests.support.examples import user
from tests.support.manual import run_example
from tests.support.pictures import png
from tests.support.programs import grpcurl, with_torchvision
from tokenwire import Client, UnsupportedError

GREEDY = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}


def ids_of(llm, messages, **options):
    reply = llm.chat(messages, **GREEDY | options)
    return [list(reply.prompt_token_ids), list(reply.message.token_ids)]


def recorded_ids(case):
    return [case["expect"]["prompt_token_ids"], case["expect"]["choices"][0]["token_ids"]]


class TestSmolVlm:
    recorded = parity.cases("smolvlm-256m")

    @pytest.fixture(scope="class")
    @staticmethod
    def served(engine):
        with real_server(engine, SMOLVLM) as server:
            yield server

    @pytest.mark.parametrize("name", recorded)
    def test_the_client_gets_vllms_ids(self, llm, name):
        case = self.recorded[name]
        assert ids_of(llm, case["body"]["messages"]) == recorded_ids(case)
        assert llm.tokenize_chat(case["body"]["messages"]).token_ids == recorded_ids(case)[0]

    def test_the_openai_sdk_gets_a_description(self, served):
        sdk = OpenAI(base_url=f"{served.url}/v1", api_key="none")
        messages = self.recorded["one-image"]["body"]["messages"]
        reply = sdk.chat.completions.create(model=SMOLVLM, messages=messages, temperature=0)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            " This is a circle.",
            349,
        )

    def test_a_rendered_chat_gives_the_same_reply_by_its_ids_and_features(self, served):
        """This is how TRL samples with images."""
        body = {"messages": self.recorded["one-image"]["body"]["messages"], "temperature": 0}
        with httpx.Client(base_url=served.url, timeout=120) as http:
            chat = http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
            rendered = http.post("/v1/chat/completions/render", json=body).json()
            reply = http.post("/inference/v1/generate", json=rendered).json()
            lacking = http.post("/inference/v1/generate", json=rendered | {"token_ids": [5]}).json()
        assert rendered["token_ids"] == chat["prompt_token_ids"]
        (place,) = rendered["features"]["mm_placeholders"]["image"]
        assert 0 < place["offset"] < place["offset"] + place["length"] < len(rendered["token_ids"])
        assert reply["choices"][0]["token_ids"] == chat["choices"][0]["token_ids"]
        assert lacking["error"]["param"] == "features.kwargs_data.image[0]"

    def test_the_manuals_example(self, served):
        image = self.recorded["one-image"]["body"]["messages"][0]["content"][0]
        photo = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        printed = run_example(
            "images.md:python", {"photo.png": photo}, {"localhost:50051": served.target}
        )
        assert printed.startswith(" This is a circle.\n")
        assert "end: " in printed
        counts = run_example(
            "images.md#size:python", {"photo.png": photo}, {"localhost:50051": served.target}
        )
        tiled, whole = map(int, counts.split())
        assert tiled > 4 * 64 > whole > 64  # SmolVLM has 64 tokens for each tile.

    @pytest.mark.programs
    def test_grpcurl_gets_a_description(self, served):
        image, question = self.recorded["one-image"]["body"]["messages"][0]["content"]
        parts = [{"image": image["image_url"]["url"].partition(",")[2]}, {"text": question["text"]}]
        request = {"messages": [{"role": "user", "parts": parts}], "sampling": {"temperature": 0}}
        (reply,) = grpcurl(served.target, "tokenwire.v1.ChatService/Chat", json.dumps(request))
        assert reply["choices"][0]["message"]["content"] == " This is a circle."


@pytest.mark.programs
class TestMistralFormat:
    recorded = parity.cases("tiny-pixtral")

    @pytest.fixture(scope="class")
    @staticmethod
    def served(engine):
        # The engine's cache holds one of the recorded images at most, so it evicts all the time.
        flags, folder = ("--mm-processor-cache-gb", "0.001"), checkpoints.tiny_pixtral()
        with real_server(engine, folder, flags=flags, env=with_torchvision()) as server:
            yield server

    @pytest.mark.vllm_cpu
    def test_the_answers_are_vllms_however_the_caches_stand(self, served):
        expected = {name: case["expect"] for name, case in self.recorded.items()}
        for _ in range(3):
            assert parity.replay(served.url, self.recorded) == expected

    @pytest.mark.vllm_cpu
    def test_images_of_one_size_share_no_cached_prefix(self, llm):
        first, other, again = (llm.chat([user([png(200, 200, n)])], **GREEDY) for n in (1, 2, 1))
        salted = llm.chat([user([png(200, 200, 1)])], cache_salt="a", **GREEDY)
        assert first.text == again.text == salted.text != other.text
        cached = [bool(reply.usage.cached_tokens) for reply in (other, again, salted)]
        assert cached == [False, True, False]

    def test_torch_serves_its_text_and_says_why_not_its_images(self, engine, llm):
        case = self.recorded["no-image"]
        assert ids_of(llm, case["body"]["messages"]) == recorded_ids(case)
        if engine == "torch":
            with pytest.raises(UnsupportedError, match="only vLLM"):
                llm.chat([user([png()])])


@pytest.mark.programs
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_other_architectures_answer_as_in_transformers(engine, name):
    folder, expected = vision_families.made(name)
    options = {"max_tokens": vision_families.TOKENS, "ignore_eos": True}
    with (
        real_server(engine, folder, env=with_torchvision()) as server,
        Client(server.target) as llm,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = pool.map(lambda chat: ids_of(llm, chat, **options), vision_families.chats() * 2)
        assert list(answers) == expected[:4] * 2
        chat = vision_families.chats()[0]
        if name == "gemma3":
            with pytest.raises(UnsupportedError, match=r"options\.max_pixels: cannot be set"):
                llm.chat(chat, mm_processor_kwargs={"max_pixels": 3136})
            return
        assert len(expected[4][0]) < len(expected[0][0])
        for smaller in (vision_families.SMALLER[name], {"max_pixels": 3136}):
            assert ids_of(llm, chat, mm_processor_kwargs=smaller, **options) == expected[4]
        assert ids_of(llm, chat, **options) == expected[0]


def test_text_only_leaves_the_tower_out(engine):
    case = TestSmolVlm.recorded["no-image"]
    with real_server(engine, SMOLVLM, "--text-only") as server, Client(server.target) as llm:
        assert ids_of(llm, case["body"]["messages"]) == recorded_ids(case)
        with pytest.raises(UnsupportedError, match="--text-only"):
            llm.chat([user([png()])])
        if engine == "torch":  # The tower has 86 of the model's 256 million parameters.
            assert "170 million parameters" in server.output
        else:
            assert "text-only mode" in server.output
