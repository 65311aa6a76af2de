"""A service that is used in its process, with no ports."""

import asyncio
from unittest.mock import patch

import psutil
import pytest

from tests.support import files
from tests.support.scripted import ScriptedEngine
from tests.support.server import HI, load
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire_server.app.loading import loader
from tokenwire_server.app.serving.service import open_service
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.intake.caller import Caller
from tokenwire_server.startup import StartupError


def settings_for(**options):
    return ServeSettings(model=str(files.qwen_folder()), engine="none", **options)


def network_sockets():
    return {connection.laddr for connection in psutil.Process().net_connections()}


@pytest.fixture
def engine():
    """It is given to whichever model is loaded."""
    engine, load_model = ScriptedEngine(load(files.qwen_folder()).tokenizer), loader.load_model
    with (
        patch.object(loader, "load_model", lambda *given: load_model(*given).with_engine(engine)),
        patch.object(engine, "close"),
    ):
        yield engine


def test_it_chats_without_a_socket_and_then_stops_its_engine(engine):
    async def chat():
        before = network_sockets()
        async with open_service(settings_for()) as service:
            request = ChatRequest(messages=HI, sampling={"max_tokens": 3})
            response = await service.chat(request, Caller())
            assert network_sockets() <= before
            engine.close.assert_not_called()
        return response

    assert asyncio.run(chat()).choices[0].message.content == " 1 1 1"
    engine.close.assert_called_once()


def test_an_error_in_the_block_also_stops_the_engine(engine):
    async def fail():
        async with open_service(settings_for()):
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(fail())
    engine.close.assert_called_once()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"workers": 2}, "only for a server that has ports"),
        ({"dtype": "half"}, "--dtype has no effect"),
        ({"chat_template": "{% if %}"}, "The chat template has an error"),
    ],
)
def test_bad_settings_are_refused_as_by_the_command(options, problem):
    async def use():
        async with open_service(settings_for(**options)):
            pass

    with pytest.raises(StartupError, match=problem):
        asyncio.run(use())
