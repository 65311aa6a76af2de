"""What becomes of each front-end flag of `vllm serve` that Tokenwire lacks under that name.

docs/from-vllm.md tells operators the same. A test compares these tables with vLLM's own parser.
"""

RENAMED = {
    "--api-server-count": "--workers",
    "--port": "--http-port",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
    "--override-generation-config": "--default-sampling",
    "--shutdown-timeout": "--drain-grace",
    "--language-model-only": "--text-only",
}
VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}

# These need more than a new name. serve_line.py translates them.
TRANSLATED = {
    *("--model", "--config", "--config-format", "--load-format", "--tokenizer-mode"),
    *("--allowed-origins", "--ssl-ca-certs", "--ssl-cert-reqs", "--skip-tokenizer-init"),
    "--lora-modules",
}
# Flags that decide the same thing as one of ours. Either, if typed, replaces the other in a file.
SAME_SUBJECT = RENAMED | {
    "--allowed-origins": "--cors-origin",
    "--config-format": "--checkpoint-format",
    "--lora-modules": "--lora",
    "--ssl-ca-certs": "--tls-client-ca",
    "--skip-tokenizer-init": "--tokenizer-backend",
    "--tokenizer-mode": "--tokenizer-backend",
    "--use-vllm-tokenizer": "--tokenizer-backend",
}

_ALWAYS = "that is always on"
_CALL_LOG = "each call logs one line, at --log-level info"
_NO_TEXT_LOGS = "prompts and replies are never logged"
# These are accepted, and the log says why they change nothing.
NOT_NEEDED = {
    "--enable-auto-tool-choice": _ALWAYS,
    "--enable-prompt-tokens-details": _ALWAYS,
    "--enable-request-id-headers": _ALWAYS,
    "--enable-scale-out": _ALWAYS,
    "--enable-server-load-tracking": _ALWAYS,
    "--enable-tokenizer-info-endpoint": _ALWAYS,
    "--log-error-stack": "an unexpected error is always logged with its stack",
    "--chat-template-content-format": "the template is probed for the content that it takes",
    "--disable-fastapi-docs": "there are no such pages",
    "--disable-uvicorn-access-log": _CALL_LOG,
    "--disable-access-log-for-endpoints": _CALL_LOG,
    "--uvicorn-log-level": _CALL_LOG,
    "--max-log-len": _NO_TEXT_LOGS,
    "--allowed-local-media-path": "callers send images, and the server reads no files for them",
}

_PROXY = "Put a proxy in front for that."
_REFUSALS = {
    "Run several servers behind a proxy instead.": [
        "--data-parallel-multi-port-external-lb",
        "--data-parallel-supervisor-port",
        "--dp-supervisor-probe-failure-threshold",
        "--dp-supervisor-probe-interval-s",
        "--dp-supervisor-probe-timeout-s",
        "--headless-client-handshake-address",
    ],
    _PROXY: [
        *("--allow-credentials", "--allowed-headers", "--allowed-methods", "--middleware"),
        *("--enable-ssl-refresh", "--ssl-ciphers", "--root-path", "--uds"),
        *("--h11-max-header-count", "--h11-max-incomplete-event-size"),
        "--sse-keep-alive-interval",
    ],
    "Drop it: Tokenwire's own gRPC API is always served, on --grpc-port.": ["--grpc"],
    "Name a parser that is built in, with --tool-call-parser.": ["--tool-parser-plugin"],
    "Give the template with --chat-template.": ["--trust-request-chat-template"],
    "Use --revision, or download the tokenizer and use --tokenizer.": ["--tokenizer-revision"],
    "Have clients send stream_options.include_usage.": ["--enable-force-include-usage"],
    "Have clients send return_tokens_as_token_ids.": ["--return-tokens-as-token-ids"],
    "Have clients leave the tools out.": ["--exclude-tools-when-tool-choice-none"],
    "Have clients set `strict` on a tool.": ["--tool-strict-level"],
    "Have clients send an effort that the template knows.": ["--reasoning-effort-map"],
    "Have clients send ids as the prompt of a completion.": [
        *("--tokens-only", "--enable-prompt-token-ids"),
    ],
    "Read /metrics, or the line that each call logs.": ["--enable-per-request-metrics"],
    f"Drop it: {_NO_TEXT_LOGS}.": ["--enable-log-outputs", "--enable-log-deltas"],
    "Drop it: replies are an assistant's, and have no fingerprint.": [
        *("--response-role", "--fingerprint-mode", "--fingerprint-value"),
    ],
    "Drop it: a request is limited by its size in bytes.": ["--max-tokenize-tokens"],
    "Drop it: it is for an API that is not served.": [
        *("--anthropic-disabled-thinking-effort", "--cohere-format", "--cohere-is-reasoning-model"),
        *("--enable-flash-late-interaction", "--enable-offline-docs"),
        *("--mm-tensor-refs-config", "--tool-server", "--trust-request-mm-kwargs"),
        "--endpoint-plugin-stop-timeout",
    ],
}
# These stop start-up, with what to do instead.
REFUSED = {flag: advice for advice, flags in _REFUSALS.items() for flag in flags}
# With this value, a refused flag asks for what Tokenwire does anyway.
HARMLESS_VALUES = {
    "--response-role": "assistant",
    "--allowed-headers": '["*"]',
    "--allowed-methods": '["*"]',
    "--fingerprint-mode": "none",
    "--sse-keep-alive-interval": "0",
    "--tool-strict-level": "auto",
}

# Of all the flags above, those that take no value.
SWITCHES = {
    *(flag for flag in (*NOT_NEEDED, *REFUSED) if flag.startswith(("--enable-", "--trust-"))),
    *("--allow-credentials", "--cohere-is-reasoning-model", "--disable-fastapi-docs", "--grpc"),
    *("--disable-uvicorn-access-log", "--exclude-tools-when-tool-choice-none", "--tokens-only"),
    *("--log-error-stack", "--return-tokens-as-token-ids", "--skip-tokenizer-init"),
    *("--data-parallel-multi-port-external-lb", "--language-model-only"),
}
SHORT = {
    "-h": "--help",
    "-asc": "--api-server-count",
    "-dpm": "--data-parallel-multi-port-external-lb",
}
ALL_SHORT = (
    *SHORT, "-ac", "-cc", "-dc", "-dcp", "-dp", "-dpa", "-dpb", "-dpe", "-dph", "-dpl", "-dpn",
    "-dpp", "-dpr", "-ep", "-n", "-pcp", "-pp", "-q", "-r", "-sc", "-tp",
)  # fmt: skip
KNOWN = {*RENAMED, *VARIABLES, *TRANSLATED, *NOT_NEEDED, *REFUSED}
