"""Tiny vision checkpoints of real architectures, with the answers that transformers gives.

They are made in a child process, because their processors need torchvision.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.processes import ROOT
from tests.support import files
from tests.support.examples import assistant, user
from tests.support.pictures import noise
from tests.support.programs import with_torchvision

_TEXT = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 2048, "initializer_range": 0.3,
}  # fmt: skip
TOKENS = 8


def chats():
    wide, tall = noise(170, 60), noise(60, 140, seed=1)
    return [
        [user([wide, "What is it?"])],
        [user(["Compare:\n", wide, tall, "\nWell?"])],
        [user(["Look.", tall]), assistant(["Yes."]), user(["Why?"])],
        [user(["No image here."])],
    ]


# Each lowers the size of the chat's image in the terms of one family's processor.
SMALLER = {"qwen2_5_vl": {"size": {"shortest_edge": 3136, "longest_edge": 3136}}}


def made(name):
    """The checkpoint's folder, and for each chat its prompt's ids and its greedy ids.

    For a family in SMALLER, the first chat follows once more with those options.
    """
    folder = files.new_folder()
    command = [sys.executable, "-m", __name__, name, folder]
    subprocess.run(command, env=os.environ | with_torchvision(), cwd=ROOT, check=True)
    return folder, json.loads((folder / "answers").read_text())


def _tokenizer(special, added=(), **named):
    from transformers import PreTrainedTokenizerFast

    core = files.small_tokenizer(["<bos>", "<pad>", *special], added)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        pad_token="<pad>",
        eos_token=special[0],
        extra_special_tokens=named,
    )


def _gemma3(t):
    """Its processor writes empty lines around an image, which merge with the text beside it."""
    names = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    lines = ["\n" * count for count in (1, 2, 3, 4)]
    tokenizer = _tokenizer(["<end_of_turn>", "<start_of_turn>", *names.values()], lines, **names)
    images = t.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    config = t.Gemma3Config(
        text_config=_TEXT | {"vocab_size": 4032, "head_dim": 32, "sliding_window": 1024},
        vision_config={
            "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
            "num_attention_heads": 2, "image_size": 56, "patch_size": 14, "vision_use_head": False,
        },
        mm_tokens_per_image=4,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names},
    )  # fmt: skip
    return t.Gemma3Processor(images, tokenizer, image_seq_length=4), config


def _qwen2_5_vl(t):
    """It gives an image's tokens positions in three dimensions, which shift all that follow."""
    names = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = _tokenizer(["<|im_end|>", "<|im_start|>", *names.values()], **names)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    config = t.Qwen2_5_VLConfig(
        text_config=_TEXT | {"vocab_size": 4032, "rope_parameters": rope},
        vision_config={
            "hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 2,
            "out_hidden_size": 64, "fullatt_block_indexes": [0],
        },
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in names},
    )  # fmt: skip
    images = t.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=224 * 224)
    return t.Qwen2_5_VLProcessor(images, tokenizer, t.Qwen2VLVideoProcessor()), config


def _part(item):
    return (
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": item}
    )


def _write(name, folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    processor, config = {"gemma3": _gemma3, "qwen2_5_vl": _qwen2_5_vl}[name](transformers)
    processor.chat_template = files.trl_templates()[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():  # Some start at zero, and the image would not count.
        if weight.dim() > 1:
            weight.data.normal_(0, 2 / weight[0].numel() ** 0.5)
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # vLLM knows Gemma's tower only under the names that the released checkpoints have.
    weights = load_file(path := folder / "model.safetensors")
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()
    }
    save_file(renamed, path, {"format": "pt"})
    answers = []
    cases = [(chat, {}) for chat in chats()]
    for chat, options in cases + [(chats()[0], SMALLER[name]) for _ in SMALLER.keys() & {name}]:
        messages = [message | {"content": list(map(_part, message["content"]))} for message in chat]
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        ids = model.generate(**inputs, max_new_tokens=TOKENS, eos_token_id=None)[0].tolist()
        answers.append([ids[:-TOKENS], ids[-TOKENS:]])
    (folder / "answers").write_text(json.dumps(answers))


if __name__ == "__main__":
    _write(sys.argv[1], Path(sys.argv[2]))
