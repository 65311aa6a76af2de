#!/usr/bin/env bash
# Writes the Python stubs of protos/ below the given folder, with the oldest supported toolchain.
set -euo pipefail
out=$1
mkdir -p "$out/tokenwire/v1"
# Python stubs carry no comments, so reflection serves descriptors.binpb, which does.
PATH="$PWD/.venv/bin:$PATH" .venv-oldest/bin/python -m grpc_tools.protoc --proto_path=protos \
    --python_out="$out" --mypy_out="quiet,relax_strict_optional_primitives:$out" \
    --descriptor_set_out="$out/tokenwire/v1/descriptors.binpb" --include_source_info \
    protos/tokenwire/v1/*.proto
PATH="$PWD/.venv/bin:$PATH" .venv-oldest/bin/python -m grpc_tools.protoc --proto_path=protos \
    --grpc_python_out="$out" --mypy_grpc_out="quiet:$out" \
    $(grep -l '^service ' protos/tokenwire/v1/*.proto)
