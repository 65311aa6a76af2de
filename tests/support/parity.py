"""Replays the requests in tests/data and compares our answers with vLLM's."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.files import DATA
from tests.support.server import events

LOGPROB_TOLERANCE = 0.02


def cases(name):
    lines = (DATA / f"{name}.jsonl").read_text().splitlines()
    return {case["name"]: case for case in map(json.loads, lines)}


def replay(url, recorded):
    """Sends eight at a time, so that batching is part of what is tested."""
    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(8) as pool:
        model = http.get("/v1/models").json()["data"][0]["id"]

        def send(case):
            return _summary(case, http.post(case["path"], json={"model": model} | case["body"]))

        return dict(zip(recorded, pool.map(send, recorded.values()), strict=True))


def expected(value):
    if isinstance(value, dict):
        return {key: expected(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(expected, value))
    return pytest.approx(value, abs=LOGPROB_TOLERANCE) if isinstance(value, float) else value


def _summary(case, response):
    summary = {"status": response.status_code}
    if response.status_code != 200:
        return summary | {"error_message": bool(response.json()["error"]["message"])}
    if case["path"] in ("/tokenize", "/detokenize"):
        return summary | _present(response.json(), "count", "tokens", "token_strs", "prompt")
    if not case["body"].get("stream"):
        return summary | _fold([response.json()])
    *chunks, last = events(response)
    return summary | {"done": last == "[DONE]"} | _fold(chunks)


def _fold(replies):
    summary, choices = {}, {}
    for reply in replies:
        summary |= _present(reply, "prompt_token_ids")
        if usage := reply.get("usage"):
            summary["usage"] = [usage["prompt_tokens"], usage["completion_tokens"]]
        for part in reply["choices"]:
            choice = choices.setdefault(part["index"], {"text": ""})
            message = part.get("message") or part.get("delta") or {}
            choice["text"] += message.get("content") or part.get("text") or ""
            choice |= _present(message, "role") | _present(part, "finish_reason", "stop_reason")
            for key, more in (("token_ids", part.get("token_ids")), ("logprobs", _logprobs(part))):
                if more:
                    choice.setdefault(key, []).extend(more)
    return summary | {"choices": [choices[index] for index in sorted(choices)]}


def _logprobs(part):
    logprobs = part.get("logprobs") or {}
    if "tokens" in logprobs:
        return list(map(list, zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)))
    return [
        [e["token"], e["bytes"], e["logprob"], [other["token"] for other in e["top_logprobs"]]]
        for e in logprobs.get("content", ())
    ]


def _present(data, *keys):
    return {key: data[key] for key in keys if data.get(key) is not None}
