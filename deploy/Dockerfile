# From the repository's root: docker build -f deploy/Dockerfile -t tokenwire .
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md LICENSE /src/
COPY protos /src/protos
COPY client /src/client
COPY server /src/server
# The image has vLLM already. Naming its extra makes pip keep to vLLM's own pins.
RUN python3 -m pip install --no-cache-dir '/src[vllm]' && rm -r /src

ENV TOKENWIRE_HOST=0.0.0.0 TOKENWIRE_ENGINE=vllm TOKENWIRE_LOG_FORMAT=json
EXPOSE 50051 8000
ENTRYPOINT ["tokenwire", "serve"]
