"""Trains a model by policy gradient, with a running server doing the sampling.

    tokenwire serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --admin-key secret
    python examples/train.py secret [HOST:PORT] [STEPS]

The task has two turns: name an animal, then say again which one it was, both in few words.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenwire import Admin, ChatReply, Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name one animal.", "Which animal did you name?"]
EPISODES = 8


def play(llm: Client, seed: int) -> list[Any]:
    history: list[Any] = []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        reply = llm.chat(
            history,
            return_token_ids=True,
            require_token_reuse=True,  # The second prompt must hold the first reply's very ids.
            logprobs=True,
            max_tokens=16,
            temperature=1,
            seed=seed,
        )
        history.append(reply)
    return history


def reward(replies: list[ChatReply]) -> float:
    first, second = (set(re.findall(r"\w+", reply.text.lower())) for reply in replies)
    agreement = len(first & second) / max(len(first | second), 1)
    return agreement - sum(len(reply.token_ids) for reply in replies) / 32


def sampled_logprobs(model: Any, llm: Client, history: list[Any]) -> torch.Tensor:
    """The trainer's log probability of each token that the server sampled."""
    tokens = llm.tokenize_chat(history, add_generation_prompt=False, return_assistant_mask=True)
    ids, mask = torch.tensor(tokens.token_ids), torch.tensor(tokens.assistant_mask)
    logits = model(ids[None, :-1]).logits[0, mask[1:]]
    return -torch.nn.functional.cross_entropy(logits, ids[mask], reduction="none")


def main(admin_key: str, target: str = "localhost:50051", steps: str = "5") -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    with Client(target) as llm, Admin(target, api_key=admin_key) as admin:
        for step in range(int(steps) + 1):
            with ThreadPoolExecutor(EPISODES) as pool:
                seeds = range(step * EPISODES, (step + 1) * EPISODES)
                episodes = list(pool.map(lambda seed: play(llm, seed), seeds))
            rewards = torch.tensor([reward(history[1::2]) for history in episodes])
            gap = 0.0
            for history, advantage in zip(episodes, rewards - rewards.mean(), strict=True):
                ours = sampled_logprobs(model, llm, history)
                served = torch.tensor(
                    [t.logprob for reply in history[1::2] for t in reply.logprobs]
                )
                gap = max(gap, (ours - served).abs().max().item())
                if step < int(steps):  # The last round only measures.
                    (-advantage * ours.sum() / EPISODES).backward()
            version = episodes[0][-1].weights_version
            print(f"{version}: reward {rewards.mean():.2f}, logprobs differ by {gap:.1e}")
            if step < int(steps):
                optimizer.step()
                optimizer.zero_grad()
                with tempfile.TemporaryDirectory() as folder:
                    model.save_pretrained(folder)
                    admin.update_weights(folder, version=f"step-{step + 1}")


if __name__ == "__main__":
    main(*sys.argv[1:])
