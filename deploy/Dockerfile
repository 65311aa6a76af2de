# From the repository's root: docker build -f deploy/Dockerfile -t tokenwire .
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md LICENSE /src/
COPY protos /src/protos
COPY client /src/client
COPY server /src/server
# Add only what the image lacks. It overrides some of torch's pins, such as NCCL's, so naming the
# vllm extra here would downgrade them. The constraints fail the build before anything is replaced.
RUN uv pip list --system --format freeze > /src/image.txt \
    && uv pip install --system --no-cache --constraints /src/image.txt '/src[audio]' \
    && rm -r /src

ENV TOKENWIRE_HOST=0.0.0.0 TOKENWIRE_ENGINE=vllm TOKENWIRE_LOG_FORMAT=json
EXPOSE 50051 8000
ENTRYPOINT ["tokenwire", "serve"]
