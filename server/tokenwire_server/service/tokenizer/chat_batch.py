"""TokenizeChatBatch: one conversation after another, each as TokenizeChat would do it."""

import asyncio
from collections.abc import Callable
from functools import partial

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire_server.intake.limits import LIMITS, check_count
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.preparing import Preparer
from tokenwire_server.service.tokenizer.tokenize import tokenize_chat


async def tokenize_chat_batch(
    request: pb.TokenizeChatBatchRequest,
    model_for: Callable[[pb.TokenizeChatRequest], ServedModel],
    preparer: Preparer,
    memory: CallMemory,
) -> pb.TokenizeChatBatchResponse:
    check_count(request.chats, "chats", LIMITS.max_batch_size, required=True)
    response = pb.TokenizeChatBatchResponse()
    memory.message_size = None  # Each conversation's work is sized by its own bytes.
    for index, chat in enumerate(request.chats):
        try:
            work = partial(tokenize_chat, model := model_for(chat), chat)
            result = await preparer.tokenize(model, chat, memory, work)
        except InvalidRequestError as error:
            error.field = f"chats[{index}].{error.field}".rstrip(".")
            raise
        memory.preparation.lower_to(0)
        await memory.reply.add(result.result.count * costs.token_in_reply(chat))
        response.results.append(result)
        await asyncio.sleep(0)  # Short conversations are tokenized on the event loop.
    return response
