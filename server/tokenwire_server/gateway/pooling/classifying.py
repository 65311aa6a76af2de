"""vLLM's route for classifiers and reward models."""

from functools import partial

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.embedding_pb2 import ClassifyRequest, ClassifyResponse
from tokenwire.wire import retrieval
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import read_prompts
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.openai import errors, requests
from tokenwire_server.gateway.pooling import shared

_READ = {*shared.FIELDS, *shared.UNSUPPORTED, "add_special_tokens", "use_activation"}


async def classify(backend: Backend, exchange: Exchange) -> None:
    body = exchange.body
    activates = body.boolean("use_activation")
    request = await exchange.translate(partial(_request, body, exchange.ignored))
    exchange.name_in_body = partial(_name_in_body, body)
    response = await backend.classify(request, exchange.caller)
    if activates and not response.results[0].probabilities:
        problem = "cannot be true: this model gives a quantity, and no probabilities"
        raise UnsupportedError(problem, field="use_activation")
    await exchange.respond_with(partial(_results, activates is False), response)


def _request(body: Fields, ignored: Ignored) -> ClassifyRequest:
    refuse_unsupported(body, shared.UNSUPPORTED | {"chat_template": None})
    if ("input" in body) == ("messages" in body):
        raise InvalidRequestError("give either input or messages", field="input")
    request = retrieval.classify_request(body)
    shared.read(body, request)
    if "messages" in body:
        chat = requests.conversation(body, ignored)
        request.inputs.add(messages=chat.messages, tools=chat.tools)
        request.template_options.CopyFrom(chat.template_options)
        ignored.add_others(body, {*_READ, *requests.CONVERSATION})
    else:
        request.inputs.extend(map(retrieval.as_classify_input, read_prompts(body, "input")))
        ignored.add_others(body, {*_READ, "input"})
    return request


def _name_in_body(body: Fields, field: str) -> str:
    if "messages" not in body or field == "max_tokens":
        return shared.name_in_body(body, field)
    return errors.name_in_body(
        body, field.removeprefix("inputs[0].").replace("inputs[0]", "messages")
    )


def _results(is_raw: bool, response: ClassifyResponse) -> Json:
    data = [
        {
            "index": index,
            "label": result.label,
            "probs": (result.scores if is_raw else result.probabilities or result.scores)[:],
            "num_classes": len(result.scores),
            **shared.cut_tokens(result.cut_tokens),
        }
        for index, result in enumerate(response.results)
    ]
    return shared.listing("classify", response, data)
