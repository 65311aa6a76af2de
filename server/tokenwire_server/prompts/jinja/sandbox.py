"""A chat template in a sandbox that renders as transformers does."""

import json
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire_server.startup import StartupError
from tokenwire_server.work import stop_if_abandoned

MAX_SECONDS = 30
"""Of CPU time. Some templates look at every message for each message."""
_PIECES_BETWEEN_CHECKS = 128
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0", "length"})
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_usual_json = json.JSONEncoder(ensure_ascii=False).encode
_PLAIN_TYPES = frozenset({bool, int, str, list, dict})


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training. It renders its body, in a scope of its own."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Look-ups like `message.role` and `loop.first` are always safe, so skip the slow checks.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            # Namespace.__getattribute__ is written in Python, and so is slow too.
            value = object.__getattribute__(obj, "_Namespace__attrs").get(attribute)
            if type(value) in _PLAIN_TYPES:
                return value
        if kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if not (ensure_ascii or sort_keys) and (indent, separators) == (None, None):
        return _usual_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
SANDBOX.filters["tojson"] = _tojson
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
GLOBAL_NAMES = frozenset(SANDBOX.globals)


class Template:
    """
    Attributes:
        literals: Every piece of text that the template itself can write or look for.
        variables: The names that it reads from outside.
    """

    def __init__(self, source: str, max_length: int) -> None:
        try:
            tree = SANDBOX.parse(source)
            # The literals come first, because Jinja folds the tree's constants in the next steps.
            self.literals = frozenset(_literals(tree))
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._compiled = compile_tree(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give another with --chat-template, or use --endpoint-types completions."
            ) from None
        self.source = source
        self.max_length = max_length

    def render(self, variables: Mapping[str, Any]) -> str:
        return run(self._compiled, variables, self.max_length, [])


def _literals(tree: nodes.Template) -> Iterator[str]:
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def compile_tree(tree: nodes.Template) -> jinja2.Template:
    template = SANDBOX.from_string(tree.set_environment(SANDBOX))  # type: ignore[arg-type]
    # Each render copies these, which takes ten times as long from Jinja's ChainMap.
    template.globals = dict(template.globals)
    return template


def run(
    compiled: jinja2.Template, variables: Mapping[str, Any], max_length: int, pieces: list[str]
) -> str:
    """Renders within limits of length and time. The output collects in `pieces` as it comes."""
    length, deadline = 0, time.thread_time() + MAX_SECONDS
    try:
        for piece in compiled.generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > max_length:
                break
            if not len(pieces) % _PIECES_BETWEEN_CHECKS:
                stop_if_abandoned()
                if time.thread_time() > deadline:
                    raise TimeoutError(f"it takes more than {MAX_SECONDS} seconds to render")
    except CancelledError:
        raise
    except Exception as error:  # A template may fail in any way on input it did not foresee.
        problem = f"the chat template rejects this conversation: {error}"
        raise InvalidRequestError(problem, field="messages") from None
    if length > max_length:
        raise TooLargeError(
            f"the rendered prompt is over the limit of {max_length} characters",
            field="messages",
            numbers={"limit": max_length},
        )
    return "".join(pieces)
