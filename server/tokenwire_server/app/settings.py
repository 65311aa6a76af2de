"""The settings of `tokenwire serve` and `tokenwire gateway`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

MODEL, GENERATION, NETWORK, OPERATIONS = "Model", "Generation", "Network and access", "Operations"
MAX_WORKERS = 64
_KEYLESS = ("metrics", "render")
FIT_IN_MEMORY = -1  # vLLM's value for --max-model-len auto.


@dataclass(frozen=True)
class Flag:
    """Offers a field such as `http_port` as --http-port and as TOKENWIRE_HTTP_PORT."""

    help: str
    group: str | None = None
    metavar: str | None = None
    min: float | None = None
    max: float | None = None
    parse: Callable[[str], object] | None = None
    """Reads the value, or raises ValueError. Without it, the field's type decides."""
    short: str | None = None


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_of(flag: str) -> str:
    return "TOKENWIRE_" + flag.removeprefix("--").replace("-", "_").upper()


@dataclass(frozen=True)
class Positional:
    """Offers a field as an argument without a flag."""

    help: str
    reads_variable: bool = False


def parse_length(text: str) -> int:
    """As in vLLM, k, m and g are powers of 1000, and K, M and G are powers of 1024."""
    if text.strip().lower() in ("auto", "-1"):
        return FIT_IN_MEMORY
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])", text.strip()):
        number, unit = found[1] or found[3], found[2] or found[4]
        power = "kmg".index(unit.lower()) + 1
        length = int(float(number) * (1000 if unit.islower() else 1024) ** power)
    else:
        try:
            length = int(text)
        except ValueError:
            raise ValueError(f"{text!r} is not a length such as 8192, 32k, 32K or auto.") from None
    if length < 2:
        raise ValueError("it must be at least 2.")
    return length


def parse_keyless(text: str) -> str:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(_KEYLESS):
        raise ValueError(f"it takes {' or '.join(_KEYLESS)}, or both with a comma between.")
    return ",".join(names)


@dataclass(kw_only=True)
class ListenSettings:
    """What `serve` and `gateway` share."""

    host: Annotated[str, Flag("The address to listen on.", NETWORK)] = "127.0.0.1"
    http_port: Annotated[
        int, Flag("The REST port; 0 picks a free one.", NETWORK, min=0, max=65535)
    ] = 8000
    tls_cert: Annotated[
        Path | None, Flag("Serve TLS with this PEM chain.", NETWORK, metavar="FILE")
    ] = None
    tls_key: Annotated[Path | None, Flag("The chain's private key.", NETWORK, metavar="FILE")] = (
        None
    )
    tls_client_ca: Annotated[
        Path | None, Flag("Demand client certificates signed by this CA.", NETWORK, metavar="FILE")
    ] = None
    cors_origin: Annotated[
        list[str] | None, Flag("Let this web origin, or *, call REST. Repeatable.", NETWORK)
    ] = None
    keyless: Annotated[
        str | None,
        Flag(
            "Serve these without a key: metrics, render, or metrics,render.",
            NETWORK,
            metavar="ROUTES",
            parse=parse_keyless,
        ),
    ] = None
    response_store: Annotated[
        str,
        Flag(
            "Where /v1/responses keeps replies: memory, none, or a redis:// URL.",
            OPERATIONS,
            metavar="WHERE",
        ),
    ] = "memory"
    memory_budget_mib: Annotated[
        int | None,
        Flag(
            "The memory that all open calls may take. Default: a quarter of what there is.",
            OPERATIONS,
            min=16,
        ),
    ] = None
    client_timeout: Annotated[
        float,
        Flag(
            "Seconds that a client may take to send, or leave a reply unread.", OPERATIONS, min=0.1
        ),
    ] = 60
    drain_delay: Annotated[
        float, Flag("Seconds after SIGTERM to go on taking calls while unready.", OPERATIONS, min=0)
    ] = 0
    drain_grace: Annotated[
        float, Flag("Seconds that open calls then get to finish.", OPERATIONS, min=0)
    ] = 30
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Flag("At info, each call logs one line.", OPERATIONS),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], Flag("How log lines are written.", OPERATIONS)
    ] = "text"
    otlp_endpoint: Annotated[
        str | None, Flag("Send traces to this OTLP/HTTP collector.", OPERATIONS, metavar="URL")
    ] = None

    @property
    def keyless_routes(self) -> list[str]:
        return self.keyless.split(",") if self.keyless else []


@dataclass(kw_only=True)
class ServeSettings(ListenSettings):
    """Serve a model over gRPC and REST. The flags of `vllm serve` work too, --config included."""

    model: Annotated[str, Positional("A Hugging Face hub name or a folder.", reads_variable=True)]
    engine: Annotated[
        Literal["auto", "vllm", "torch", "none"],
        Flag("auto: vLLM if it has a device, else torch. none: only tokenize.", MODEL),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16", "float", "half"],
        Flag("The weights' precision.", MODEL),
    ] = "auto"
    max_model_len: Annotated[
        int | None,
        Flag(
            "A context length such as 8192 or 32k, or auto: the most that fits in memory.",
            MODEL,
            metavar="LENGTH",
            parse=parse_length,
        ),
    ] = None
    served_model_name: Annotated[
        list[str] | None,
        Flag("One or more names for requests. Default: MODEL.", MODEL, metavar="NAME"),
    ] = None
    revision: Annotated[str | None, Flag("A hub branch, tag or commit.", MODEL)] = None
    checkpoint_format: Annotated[
        Literal["auto", "huggingface", "mistral"], Flag("Which files to read.", MODEL)
    ] = "auto"
    tokenizer: Annotated[
        str | None, Flag("Another tokenizer: a file, folder or hub name.", MODEL, metavar="PATH")
    ] = None
    tokenizer_backend: Annotated[
        str,
        Flag(
            "auto, huggingface, mistral, sentencepiece, tiktoken, vllm, byte, null, or a plug-in.",
            MODEL,
            metavar="NAME",
        ),
    ] = "auto"
    use_vllm_tokenizer: Annotated[bool, Flag("The same as --tokenizer-backend vllm.", MODEL)] = (
        False
    )
    tokenizer_option: Annotated[
        list[str] | None, Flag("A setting of the backend. Repeatable.", MODEL, metavar="KEY=VALUE")
    ] = None
    chat_template: Annotated[
        str | None, Flag("A Jinja template to use: a file, or its text.", MODEL, metavar="FILE")
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None,
        Flag("Template variables for requests that do not set them.", MODEL, metavar="JSON"),
    ] = None
    text_only: Annotated[
        bool, Flag("Take no images, and do not load the model's vision tower.", MODEL)
    ] = False
    lora: Annotated[
        list[str] | None,
        Flag("Serve a LoRA adapter under a name. Repeatable.", MODEL, metavar="NAME=PATH"),
    ] = None
    headless: Annotated[
        bool, Flag("Only run this node's share of a vLLM engine that another node serves.", MODEL)
    ] = False
    endpoint_types: Annotated[
        str | None,
        Flag("chat, completions, or chat,completions. Default: all that work.", GENERATION),
    ] = None
    tool_call_parser: Annotated[
        str,
        Flag(
            "auto, none, mistral, harmony, hermes, qwen3_xml, llama3_json, or one of vLLM's.",
            GENERATION,
            metavar="NAME",
        ),
    ] = "auto"
    reasoning_parser: Annotated[
        str,
        Flag("auto, none, think, mistral, harmony, or one of vLLM's.", GENERATION, metavar="NAME"),
    ] = "auto"
    default_sampling: Annotated[
        str | None,
        Flag('Values for unset fields: {"temperature": 0.2}.', GENERATION, metavar="JSON"),
    ] = None
    generation_config: Annotated[
        str,
        Flag(
            "The generation_config.json to use: auto (the model's), vllm (none), or a folder's.",
            GENERATION,
            metavar="SOURCE",
        ),
    ] = "auto"
    clamp_max_tokens: Annotated[
        bool, Flag("Lower a max_tokens that does not fit; do not refuse it.", GENERATION)
    ] = False
    no_marker_protection: Annotated[
        bool, Flag("Let message text spell control tokens.", GENERATION)
    ] = False
    prompt_cache_mib: Annotated[
        int, Flag("Memory for earlier turns and their ids; 0 is off.", GENERATION, min=0)
    ] = 256
    image_cache_mib: Annotated[
        int, Flag("Memory for the processed images of earlier turns; 0 is off.", GENERATION, min=0)
    ] = 2048
    allowed_media_domains: Annotated[
        list[str] | None,
        Flag("Fetch image URLs from these hosts. Default: none.", NETWORK, metavar="HOST[:PORT]"),
    ] = None
    grpc_port: Annotated[
        int, Flag("The gRPC port; 0 picks a free one.", NETWORK, min=0, max=65535)
    ] = 50051
    api_key: Annotated[
        list[str] | None,
        Flag("Demand one of these keys. Default: VLLM_API_KEY.", NETWORK, metavar="KEY"),
    ] = None
    api_key_file: Annotated[
        Path | None,
        Flag(
            "Demand one of the keys in this file: KEY or KEY NAME on each line.",
            NETWORK,
            metavar="FILE",
        ),
    ] = None
    admin_key: Annotated[
        list[str] | None, Flag("Turn on admin calls, for these keys alone.", NETWORK, metavar="KEY")
    ] = None
    max_connection_age: Annotated[
        float | None, Flag("Seconds until a gRPC client is asked to reconnect.", NETWORK, min=1)
    ] = None
    workers: Annotated[
        int | None,
        Flag(
            "Processes that take calls. Default: one for each data-parallel rank.",
            OPERATIONS,
            min=1,
            max=MAX_WORKERS,
        ),
    ] = None
    max_sequences: Annotated[
        int | None,
        Flag(
            "Refuse calls past this many queued or generating choices. Default: they wait.",
            OPERATIONS,
            min=1,
        ),
    ] = None
    stall_timeout: Annotated[
        float, Flag("Seconds without progress until unready.", OPERATIONS, min=0.1)
    ] = 30

    @property
    def worker_count(self) -> int:
        return self.workers or 1

    @property
    def names(self) -> list[str]:
        """The names that requests may use. Replies carry the first."""
        return list(dict.fromkeys(self.served_model_name or [self.model]))

    @property
    def adapters(self) -> list[tuple[str, str]]:
        """The name and the path of each --lora."""
        return [entry.partition("=")[::2] for entry in self.lora or ()]

    @property
    def stated_length(self) -> int | None:
        """--max-model-len, if it is a number."""
        return None if self.max_model_len == FIT_IN_MEMORY else self.max_model_len


SERVE_FLAGS = frozenset(flag_of(field.name) for field in fields(ServeSettings))


@dataclass(kw_only=True)
class TargetSettings:
    """How to reach a server."""

    target: Annotated[str, Flag("The server's gRPC address.", metavar="HOST:PORT")] = (
        "localhost:50051"
    )
    target_tls: Annotated[bool, Flag("Use TLS, trusting the system's CAs.")] = False
    target_ca: Annotated[Path | None, Flag("Use TLS, trusting this CA.", metavar="FILE")] = None
    target_cert: Annotated[
        Path | None, Flag("A client certificate to present.", metavar="FILE")
    ] = None
    target_key: Annotated[Path | None, Flag("That certificate's private key.", metavar="FILE")] = (
        None
    )


@dataclass(kw_only=True)
class GatewaySettings(ListenSettings, TargetSettings):
    """Serve the REST gateway alone, in front of a Tokenwire server."""
