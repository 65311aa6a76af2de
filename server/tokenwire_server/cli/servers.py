"""`tokenwire serve` and `tokenwire gateway`: their logs, and what they print once ready."""

import logging

from tokenwire_server.app.launch import launch
from tokenwire_server.app.serving.gateway import gateway as run_gateway
from tokenwire_server.app.serving.serve import Listening
from tokenwire_server.app.settings import GatewaySettings, ServeSettings
from tokenwire_server.chat.capability import Capability
from tokenwire_server.cli.serve_line import ServeLine
from tokenwire_server.telemetry.logs import configure_logs

log = logging.getLogger(__name__)


def serve(settings: ServeSettings, line: ServeLine) -> None:
    configure_logs(settings.log_level, settings.log_format == "json")
    for note in line.notes:
        log.info("%s", note)
    launch(settings, line.engine_flags, _announce)


def gateway(settings: GatewaySettings) -> None:
    configure_logs(settings.log_level, settings.log_format == "json")
    title = f"Tokenwire's gateway to {settings.target}"
    run_gateway(settings, lambda url: print(f"{title}\n  REST  {url}/v1", flush=True))


def _announce(server: Listening) -> None:
    print(_banner(server), flush=True)


def _banner(server: Listening) -> str:
    model = server.model
    if Capability.CHAT not in model.missing:
        data = '{"messages":[{"role":"user","content":"Hi"}],"sampling":{"max_tokens":32}}'
        method = "ChatService/Chat"
    elif Capability.CLASSIFY not in model.missing and Capability.RERANK in model.missing:
        data, method = '{"inputs":[{"text":"What a fine day!"}]}', "EmbeddingService/Classify"
    else:
        text = "Hello, world!" if model.tokenizer.traits.encodes_text else "1 2 3"
        data, method = f'{{"texts":["{text}"]}}', "TokenizerService/Tokenize"
    flags = "" if server.url.startswith("https") else "-plaintext "
    if server.needs_key:
        flags += '-H "authorization: Bearer $TOKENWIRE_API_KEY" '
    target = server.grpc_address.replace("0.0.0.0:", "localhost:").replace("[::]:", "localhost:")
    return (
        f"\nTokenwire is serving {model.facts.name} (engine: {model.description.engine})\n"
        f"  gRPC  {server.grpc_address}\n"
        f"  REST  {server.url}/v1\n"
        f"Try it:\n  grpcurl {flags}-d '{data}' {target} tokenwire.v1.{method}\n"
    )
