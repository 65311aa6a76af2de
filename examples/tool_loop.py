"""Lets the model call a function, gives it the result, and prints its answer.

    python examples/tool_loop.py [HOST:PORT]

The model's chat template must show tools. `tokenwire info` says whether it does.
"""

import json
import sys
from typing import Any

from tokenwire import Client

TEMPERATURES = {"Lyon": 17, "Graz": 12}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_temperature",
            "description": "Returns the temperature in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": list(TEMPERATURES)}},
                "required": ["city"],
            },
            "strict": True,
        },
    }
]


def get_temperature(city: str) -> str:
    return f"It is {TEMPERATURES[city]} degrees in {city}."


def main(target: str = "localhost:50051") -> None:
    history: list[Any] = [{"role": "user", "content": "How warm is it in Lyon?"}]
    with Client(target) as llm:
        for turn in range(5):
            reply = llm.chat(
                history,
                tools=TOOLS,
                tool_choice="auto" if turn else "required",  # Small models need the first push.
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=200,
            )
            history.append(reply)
            if reply.finish_reason != "tool_calls":
                print("answer:", reply.text)
                return
            for call in reply.tool_calls:
                print(f"call: {call.name}({call.arguments})")
                result = get_temperature(**json.loads(call.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    sys.exit("The model was still calling tools after five turns.")


if __name__ == "__main__":
    main(*sys.argv[1:])
