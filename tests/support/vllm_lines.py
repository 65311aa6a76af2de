"""`vllm serve` command lines as vLLM's recipes and the models' own cards publish them."""

import shlex

_PUBLISHED = {
    "mistral-large-3": """
        mistralai/Mistral-Large-3-675B-Instruct-2512 --tensor-parallel-size 8
        --tokenizer_mode mistral --config_format mistral --load_format mistral
        --enable-auto-tool-choice --tool-call-parser mistral""",
    "kimi-k2, second node": """
        moonshotai/Kimi-K2-Instruct --headless --data-parallel-start-rank 8 --port 8000
        --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16
        --data-parallel-size-local 8 --data-parallel-address 127.0.0.1
        --data-parallel-rpc-port 13345 --enable-expert-parallel --max-num-batched-tokens 8192
        --max-num-seqs 256 --gpu-memory-utilization 0.85 --enable-auto-tool-choice
        --tool-call-parser kimi_k2""",
    "qwen3.6": """
        Qwen/Qwen3.6-35B-A3B --tensor-parallel-size 8 --max-model-len 262144
        --reasoning-parser qwen3
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}' """,
    "qwen3.5": """
        Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --language-model-only
        --reasoning-parser qwen3 --enable-prefix-caching --enable-auto-tool-choice
        --tool-call-parser qwen3_coder
        --default-chat-template-kwargs '{"enable_thinking": false}' """,
}
LINES = {name: shlex.split(line) for name, line in _PUBLISHED.items()}
