"""Python's types and functions as JSON schemas, for `parse` and for tools."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.conversation_pb2 import Tool


def schema_and_reader(kind: Any) -> tuple[Mapping[str, Any], Callable[[str], Any]]:
    """Takes a schema, or any type that pydantic knows. The reader raises ValueError."""
    if isinstance(kind, Mapping):
        return kind, json.loads
    adapter, schema = _described(kind, "schema")
    # pydantic would drop other fields, but a model that may write them can go on for ever.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema, adapter.validate_json


def tool_of(given: Callable[..., Any], field: str) -> Tool:
    """Takes a function, whose parameters are the tool's, or a class, whose fields are."""
    name = getattr(given, "__name__", "")
    if not name.isidentifier():
        raise InvalidRequestError("has no name; define it with `def` or `class`", field=field)
    _, schema = _described(given, field)
    if schema.get("type", "object") != "object":
        raise InvalidRequestError("must take all its arguments by name", field=field)
    # A class's schema has its docstring, without the one that `dataclass` makes up.
    description = schema.pop("description", None)
    if inspect.isroutine(given):
        description = inspect.getdoc(given)
    schema.pop("title", None)
    for part in schema.get("properties", {}).values():
        part.pop("title", None)  # It repeats the name, and would cost tokens in every prompt.
    return Tool(
        name=name, description=description, parameters=json.dumps(schema, ensure_ascii=False)
    )


def _described(kind: Any, field: str) -> tuple[Any, dict[str, Any]]:
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        return adapter, adapter.json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise InvalidRequestError(f"has no JSON schema: {error.message}", field=field) from None
