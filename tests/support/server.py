"""The real service on real sockets, in this process, around the scripted engine."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache, cached_property, lru_cache

import httpx

from harness.processes import Endpoint, wait_for
from tests.support.prompts import spelled
from tests.support.scripted import ScriptedEngine
from tokenwire import Client
from tokenwire_server.app.loading.loader import load_model
from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.listeners import grpc_listener, rest_listener
from tokenwire_server.app.serving.process import ProcessRole
from tokenwire_server.app.serving.service import make_ready
from tokenwire_server.app.settings import ListenSettings, ServeSettings
from tokenwire_server.rpc.loop import EventLoop
from tokenwire_server.service import Service
from tokenwire_server.service.tasks import PoolingTask, TranscribeTask

HI = [{"role": "user", "content": "Hi"}]
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@cache
def _loop():
    loop = EventLoop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    """grpc.aio wants one event loop in a process, so async clients share the servers'."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


@lru_cache(maxsize=32)  # There are hundreds of templates, and each has a tokenizer of its own.
def load(path, **settings):
    """What `tokenwire serve --engine none` loads from a folder or a tokenizer file."""
    if path.is_file():
        settings = {"tokenizer": str(path), **settings}
    folder = str(path.parent if path.is_file() else path)
    if "chat_template" in settings:
        settings["chat_template"] = str(settings["chat_template"])
    settings = {"engine": "none", "served_model_name": ["test"], **settings}
    return load_model(ServeSettings(model=folder, **settings), [])


class Server(Endpoint):
    def __init__(self, model, context_length=8192, store=None, adapters=None, **service_options):
        self._store = store
        self.tokenizer = model.tokenizer
        has_own_engine = isinstance(model.task, PoolingTask | TranscribeTask)
        self.engine = None if has_own_engine else ScriptedEngine(model.tokenizer, context_length)
        if adapters:
            self.engine.adapters, self.engine.missing = adapters, {}
        self.model = model.with_engine(self.engine) if self.engine else replace(model)
        self._stack = AsyncExitStack()
        run(self._start(service_options))
        self.client = Client(self.target, max_retries=0, timeout=60)
        self._stack.callback(self.client.close)

    async def _start(self, options):
        self.service = service = Service(model_name=self.model.facts.name, **options)
        self._stack.callback(service.close)
        await make_ready(service, self.model, ProcessRole())
        enter = self._stack.enter_async_context
        self.target = await enter(grpc_listener(service, "127.0.0.1:0", grace=0))
        listener = network.listen("127.0.0.1", 0, "--http-port")
        settings = ListenSettings(client_timeout=service.client_timeout)
        self.url = await enter(rest_listener(service, listener, settings, self._store, grace=0.1))

    def close(self):
        asyncio.run_coroutine_threadsafe(self._stack.aclose(), _loop())

    @cached_property
    def http(self):
        return self._stack.enter_context(httpx.Client(base_url=self.url, timeout=60, verify=False))

    def post(self, path=CHAT, **fields):
        body = {"messages": HI, **fields} if path == CHAT else fields
        return self.http.post(path, content=json.dumps(body))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special=False, parse_special=True)

    def say(self, text, end=True):
        """Scripts a reply, one token to a step, and returns its ids."""
        ids = (self.ids(text) if isinstance(text, str) else text) + [self.eos] * end
        self.engine.script = [[token_id] for token_id in ids]
        return ids

    def call_then_answer(self, name, arguments, result):
        """Scripts a thought and a call, and an answer once the prompt shows the call's result."""
        call = json.dumps({"name": name, "arguments": arguments})

        def script(job):
            prompt = spelled(self.model, job.prompt.ids)
            is_answered = result in prompt.partition("<tool_response>")[2]
            text = f"It is {result}." if is_answered else f"<tool_call>\n{call}\n</tool_call>"
            return [[i] for i in (*self.ids(f"<think>\nHm.\n</think>\n\n{text}"), self.eos)]

        self.engine.script_for = script

    def last_prompt(self):
        return spelled(self.model, self.engine.jobs[-1].prompt.ids)

    @property
    def eos(self):
        return self.tokenizer.eos_token_id

    def wait_until_busy(self, jobs=1):
        wait_for(lambda: self.engine.active_jobs == jobs, "the engine to have the job")


def events(response):
    """The data of each server-sent event: JSON, or the text [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    data = [block.rpartition("\n")[2].removeprefix("data: ") for block in blocks if block[0] != ":"]
    return [text if text == "[DONE]" else json.loads(text, parse_constant=int) for text in data]


def begun(stream):
    """Reads a stream in the background. Returns its reply's future once a chunk has come."""
    next(chunks := iter(stream))
    pool = ThreadPoolExecutor(1)
    reply = pool.submit(lambda: [*chunks, stream.reply()][-1])
    pool.shutdown(wait=False)
    return reply


def assert_idle(server):
    def load():
        names = (
            "active_calls",
            "sequences",
            "queued_sequences",
            "engine_jobs",
            "memory_reserved_bytes",
        )
        return [server.metric(f"tokenwire_{name}") for name in names]

    wait_for(lambda: load() == [0] * 5, "the server to be idle", seconds=5)
