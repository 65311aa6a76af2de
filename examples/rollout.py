"""Samples a conversation for training: one sequence of ids, and which of them the model chose.

    python examples/rollout.py [HOST:PORT]

A reply carries its sampled ids back into the next prompt, so each prompt extends the sequence so
far even where the model split a word differently from the tokenizer.
"""

import sys
from typing import Any

from tokenwire import Client

QUESTIONS = ["Name a colour.", "Now an animal.", "Put both in a sentence."]


def main(target: str = "localhost:50051") -> None:
    history: list[Any] = []
    sequence: list[int] = []
    logprobs: list[float | None] = []  # None where the model did not choose the token.
    with Client(target) as llm:
        for question in QUESTIONS:
            history.append({"role": "user", "content": question})
            reply = llm.chat(history, return_token_ids=True, logprobs=True, max_tokens=24, seed=1)
            history.append(reply)
            if sequence:
                extends = reply.prompt_token_ids[: len(sequence)] == sequence
                print("This prompt extends the last one:", extends)
                if not extends:
                    sys.exit(f"The template rewrote turns {reply.response.token_reuse.reencoded}.")
            logprobs += [None] * (len(reply.prompt_token_ids) - len(sequence))
            logprobs += [entry.logprob for entry in reply.logprobs]
            sequence = reply.prompt_token_ids + reply.token_ids
        print(llm.detokenize(sequence))
    chosen = [value for value in logprobs if value is not None]
    print(f"{len(sequence)} ids, {len(chosen)} of them sampled, log probability {sum(chosen):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
