"""Prints docs/api.md, from the comments in the protos."""

from collections.abc import Iterator
from importlib.resources import files

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)

_INTRODUCTION = """\
<!-- Generated from protos/ by `make protos`. -->

# API reference

The package is `tokenwire.v1`. Its `.proto` files are in [protos/](../protos), and in the installed
Python package under `tokenwire/protos`. [Errors](errors.md) are gRPC statuses.
"""
# Where things are in a file's descriptor, which is how its comments are addressed.
_MESSAGES, _ENUMS, _SERVICES, _MEMBERS, _NESTED_ENUMS = 4, 5, 6, 2, 4


class _Page:
    def __init__(self, file: FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(location.path): " ".join(location.leading_comments.split())
            for location in file.source_code_info.location
        }

    def services(self) -> Iterator[str]:
        for index, service in enumerate(self._file.service):
            path = (_SERVICES, index)
            yield from self._opening(service.name, path, "RPC", "Request", "Response")
            for position, method in enumerate(service.method):
                request = "stream of " * method.client_streaming + _link(method.input_type)
                response = "stream of " * method.server_streaming + _link(method.output_type)
                yield self._row((*path, _MEMBERS, position), method.name, request, response)

    def types(self) -> Iterator[str]:
        for index, message in enumerate(self._file.message_type):
            path = (_MESSAGES, index)
            yield from self._opening(message.name, path, "Field", "Type")
            for position, field in enumerate(message.field):
                yield self._row((*path, _MEMBERS, position), field.name, _type(field, message))
            for position, enum in enumerate(message.enum_type):
                yield from self._enum(enum, (*path, _NESTED_ENUMS, position))
        for index, enum in enumerate(self._file.enum_type):
            yield from self._enum(enum, (_ENUMS, index))

    def _enum(self, enum: EnumDescriptorProto, path: tuple[int, ...]) -> Iterator[str]:
        yield from self._opening(enum.name, path, "Value")
        for position, value in enumerate(enum.value):
            yield self._row((*path, _MEMBERS, position), value.name)

    def _opening(self, name: str, path: tuple[int, ...], *columns: str) -> Iterator[str]:
        yield f"\n### {name}\n\n{self._comment(path)}\n"
        yield f"| {' | '.join(columns)} | Meaning |\n|{'---|' * (len(columns) + 1)}"

    def _row(self, path: tuple[int, ...], name: str, *cells: str) -> str:
        return f"| {' | '.join([f'`{name}`', *cells, self._comment(path)])} |"

    def _comment(self, path: tuple[int, ...]) -> str:
        return self._comments[path].replace("\\", "\\\\").replace("|", "\\|").replace("<", "&lt;")


def _link(full_name: str) -> str:
    name = full_name.rpartition(".")[2]
    return f"[{name}](#{name.lower()})"


def _type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return f"map of {' to '.join(_type(part, entry) for part in entry.field)}"
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = _link(field.type_name) if field.type_name else scalar
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name}, one of `{message.oneof_decl[field.oneof_index].name}`"
    return name


def main() -> None:
    data = files("tokenwire.v1").joinpath("descriptors.binpb").read_bytes()
    pages = [_Page(file) for file in FileDescriptorSet.FromString(data).file]
    print(_INTRODUCTION, "## Services", *(line for p in pages for line in p.services()), sep="\n")
    print("\n## Messages", *(line for page in pages for line in page.types()), sep="\n")


if __name__ == "__main__":
    main()
