"""The options of each command. Each one also reads a TOKENWIRE_* variable of the same name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

MODEL, GENERATION, NETWORK, OPERATIONS = "Model", "Generation", "Network and access", "Operations"


def option(flag: str, help: str, panel: str | None = None, **more: Any) -> Any:
    variable = "TOKENWIRE_" + flag.split("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(
        flag, help=help, envvar=variable, show_envvar=False, rich_help_panel=panel, **more
    )


def _file(flag: str, help: str, panel: str | None = None) -> Any:
    return option(flag, help, panel, metavar="FILE")


@dataclass(kw_only=True)
class ListenSettings:
    """What `serve` and `gateway` share."""

    host: Annotated[str, option("--host", "The address to listen on.", NETWORK)] = "127.0.0.1"
    http_port: Annotated[
        int, option("--http-port", "The REST port; 0 picks a free one.", NETWORK, min=0, max=65535)
    ] = 8000
    tls_cert: Annotated[
        Path | None, _file("--tls-cert", "Serve TLS with this PEM chain.", NETWORK)
    ] = None
    tls_key: Annotated[Path | None, _file("--tls-key", "The chain's private key.", NETWORK)] = None
    tls_client_ca: Annotated[
        Path | None,
        _file("--tls-client-ca", "Demand client certificates signed by this CA.", NETWORK),
    ] = None
    cors_origin: Annotated[
        list[str] | None,
        option("--cors-origin", "Let this web origin, or *, call REST. Repeatable.", NETWORK),
    ] = None
    drain_delay: Annotated[
        float,
        option(
            "--drain-delay",
            "Seconds after SIGTERM to go on taking calls while unready.",
            OPERATIONS,
            min=0,
        ),
    ] = 0
    drain_grace: Annotated[
        float,
        option("--drain-grace", "Seconds that open calls then get to finish.", OPERATIONS, min=0),
    ] = 30
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        option("--log-level", "At info, each call logs one line.", OPERATIONS),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], option("--log-format", "How log lines are written.", OPERATIONS)
    ] = "text"
    otlp_endpoint: Annotated[
        str | None,
        option(
            "--otlp-endpoint", "Send traces to this OTLP/HTTP collector.", OPERATIONS, metavar="URL"
        ),
    ] = None


@dataclass(kw_only=True)
class ServeSettings(ListenSettings):
    """Serve a model over gRPC and REST. Flags after `--` go to the vLLM engine."""

    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face hub name or a folder.", envvar="TOKENWIRE_MODEL", show_envvar=False
        ),
    ]
    engine: Annotated[
        Literal["auto", "vllm", "torch", "none"],
        option(
            "--engine", "auto: vLLM if it has a device, else torch. none: only tokenize.", MODEL
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        option("--dtype", "The weights' precision.", MODEL),
    ] = "auto"
    max_model_len: Annotated[
        int | None,
        option("--max-model-len", "A context length below the model's own.", MODEL, min=2),
    ] = None
    served_model_name: Annotated[
        str | None, option("--served-model-name", "The name in requests. Default: MODEL.", MODEL)
    ] = None
    revision: Annotated[str | None, option("--revision", "A hub branch, tag or commit.", MODEL)] = (
        None
    )
    checkpoint_format: Annotated[
        Literal["auto", "huggingface", "mistral"],
        option("--checkpoint-format", "Which files to read.", MODEL),
    ] = "auto"
    tokenizer: Annotated[
        str | None,
        option(
            "--tokenizer", "Another tokenizer: a file, folder or hub name.", MODEL, metavar="PATH"
        ),
    ] = None
    tokenizer_backend: Annotated[
        str,
        option(
            "--tokenizer-backend",
            "auto, huggingface, mistral, sentencepiece, tiktoken, vllm, byte, null, or a plug-in.",
            MODEL,
            metavar="NAME",
        ),
    ] = "auto"
    use_vllm_tokenizer: Annotated[
        bool, option("--use-vllm-tokenizer", "The same as --tokenizer-backend vllm.", MODEL)
    ] = False
    tokenizer_option: Annotated[
        list[str] | None,
        option(
            "--tokenizer-option",
            "A setting of the backend. Repeatable.",
            MODEL,
            metavar="KEY=VALUE",
        ),
    ] = None
    chat_template: Annotated[
        Path | None, _file("--chat-template", "A Jinja template to use.", MODEL)
    ] = None
    endpoint_types: Annotated[
        str | None,
        option(
            "--endpoint-types",
            "chat, completions, or chat,completions. Default: all that work.",
            GENERATION,
        ),
    ] = None
    tool_call_parser: Annotated[
        str,
        option(
            "--tool-call-parser",
            "auto, none, mistral, hermes, qwen3_xml, llama3_json, or vllm:NAME.",
            GENERATION,
            metavar="NAME",
        ),
    ] = "auto"
    reasoning_parser: Annotated[
        str,
        option(
            "--reasoning-parser",
            "auto, none, think, mistral, or vllm:NAME.",
            GENERATION,
            metavar="NAME",
        ),
    ] = "auto"
    default_sampling: Annotated[
        str | None,
        option(
            "--default-sampling",
            'Values for unset fields: {"temperature": 0.2}.',
            GENERATION,
            metavar="JSON",
        ),
    ] = None
    clamp_max_tokens: Annotated[
        bool,
        option(
            "--clamp-max-tokens",
            "Lower a max_tokens that does not fit; do not refuse it.",
            GENERATION,
        ),
    ] = False
    no_marker_protection: Annotated[
        bool, option("--no-marker-protection", "Let message text spell control tokens.", GENERATION)
    ] = False
    prompt_cache_mib: Annotated[
        int,
        option(
            "--prompt-cache-mib",
            "Memory for the ids of earlier turns; 0 is off.",
            GENERATION,
            min=0,
        ),
    ] = 128
    grpc_port: Annotated[
        int, option("--grpc-port", "The gRPC port; 0 picks a free one.", NETWORK, min=0, max=65535)
    ] = 50051
    api_key: Annotated[
        list[str] | None,
        option("--api-key", "Demand this key. Repeatable.", NETWORK, metavar="KEY"),
    ] = None
    api_key_file: Annotated[
        Path | None,
        _file("--api-key-file", "Demand one of the keys in this file, one to a line.", NETWORK),
    ] = None
    max_connection_age: Annotated[
        float | None,
        option(
            "--max-connection-age",
            "Seconds until a gRPC client is asked to reconnect.",
            NETWORK,
            min=1,
        ),
    ] = None
    max_sequences: Annotated[
        int,
        option(
            "--max-sequences",
            "Choices that may be queued or generating at once.",
            OPERATIONS,
            min=1,
        ),
    ] = 1024
    stall_timeout: Annotated[
        float,
        option("--stall-timeout", "Seconds without progress until unready.", OPERATIONS, min=0.1),
    ] = 30


@dataclass(kw_only=True)
class TargetSettings:
    """How to reach a server."""

    target: Annotated[
        str, option("--target", "The server's gRPC address.", metavar="HOST:PORT")
    ] = "localhost:50051"
    target_tls: Annotated[bool, option("--target-tls", "Use TLS, trusting the system's CAs.")] = (
        False
    )
    target_ca: Annotated[Path | None, _file("--target-ca", "Use TLS, trusting this CA.")] = None
    target_cert: Annotated[
        Path | None, _file("--target-cert", "A client certificate to present.")
    ] = None
    target_key: Annotated[Path | None, _file("--target-key", "That certificate's private key.")] = (
        None
    )


@dataclass(kw_only=True)
class GatewaySettings(ListenSettings, TargetSettings):
    """Serve the REST gateway alone, in front of a Tokenwire server."""


@dataclass(kw_only=True)
class ClientSettings(TargetSettings):
    api_key: Annotated[str | None, option("--api-key", "The server's key.", metavar="KEY")] = None


Json = Annotated[bool, option("--json", "Print JSON.")]


@dataclass(kw_only=True)
class ChatSettings(ClientSettings):
    """Talk to the model. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."""

    system: Annotated[str | None, option("--system", "A system message.")] = None
    temperature: Annotated[float | None, option("--temperature", "Default: the server's.")] = None
    max_tokens: Annotated[int | None, option("--max-tokens", "The longest reply, in tokens.")] = (
        None
    )
    tools: Annotated[
        Path | None, _file("--tools", "A JSON array of tools. You type their results.")
    ] = None


@dataclass(kw_only=True)
class TokenizeSettings(ClientSettings):
    """Show the tokens of a text, or of a chat as the model would get it."""

    text: Annotated[str | None, typer.Argument(help="Default: --file, else standard input.")] = None
    file: Annotated[Path | None, _file("--file", "Read the input from this file.")] = None
    chat: Annotated[
        bool,
        option("--chat", "The input is a user's message, or JSON: messages, or a chat request."),
    ] = False
    json: Json = False


@dataclass(kw_only=True)
class DetokenizeSettings(ClientSettings):
    """Show the text that token ids spell."""

    ids: Annotated[
        list[str] | None, typer.Argument(help="Default: --file, else standard input.")
    ] = None
    file: Annotated[Path | None, _file("--file", "Read the ids from this file.")] = None
    skip_special_tokens: Annotated[
        bool, option("--skip-special-tokens", "Leave special tokens out.")
    ] = False
    json: Json = False


@dataclass(kw_only=True)
class InfoSettings(ClientSettings):
    """Describe the served model."""

    json: Json = False
