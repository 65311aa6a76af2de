"""Finds the loop in which a template writes the messages, and what an iteration of it can read.

An iteration of a Jinja loop can change nothing but namespaces. So its text, and the namespaces
after it, follow from the loop's item and from the variables that it names. If those are the same as
in an earlier render, it can be skipped. `bookmarks.py` does that, through the hooks added here.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jinja2 import nodes

HOOKS = "__tokenwire"
"""The variable through which the template reaches a `bookmarks.HookedRender`."""
_NEARBY = {"index", "index0", "first", "last", "previtem", "nextitem"}
_INDEX0, _INDEX = (
    nodes.Getattr(nodes.Name("loop", "load"), name, "load") for name in ("index0", "index")
)
_ONE = nodes.Const(1)
# From the second iteration on, none of these is past the next item, or wraps around to the last.
_NEARBY_POSITIONS = (
    *(nodes.Const(0), _INDEX0, _INDEX),
    *(nodes.Add(_INDEX0, _ONE), nodes.Sub(_INDEX0, _ONE), nodes.Sub(_INDEX, _ONE)),
)


@dataclass
class Reads:
    """What the loop's body, and the macros that it may call, can read."""

    whole: set[str] = field(default_factory=set)
    nearby: set[str] = field(default_factory=set)
    """Lists that are read only up to the position after the current one."""
    macros: set[str] = field(default_factory=set)
    is_bounded: bool = True
    """False if an iteration may also depend on chance, or on how many follow."""


def add_hooks(tree: nodes.Template) -> Reads | None:
    """Changes the tree. None if an iteration may depend on the messages far after it."""
    loops = [loop for loop in _outer_loops(tree.body) if loop.find(nodes.Output)]
    loop = max(loops, key=lambda node: len(list(node.find_all(nodes.Node))), default=None)
    if not loop or loop.recursive or loop.test:
        return None
    reads = Reads()
    _note(loop.body, reads, in_main_loop=True)
    macros = list(tree.find_all(nodes.Macro))
    while called := [macro for macro in macros if macro.name in reads.whole - reads.macros]:
        reads.macros.update(macro.name for macro in called)
        _note(called, reads, in_main_loop=False)
    reads.nearby -= reads.whole
    lists = {"messages", *(node.name for node in (loop.iter,) if isinstance(node, nodes.Name))}
    # A body that reads the whole list sees another value after every new message.
    if not reads.is_bounded or reads.whole & lists:
        return None
    values = [
        nodes.Pair(nodes.Const(name), nodes.Name(name, "load"))
        for name in sorted(reads.whole | reads.nearby)
    ]
    loop.iter = _call("enter", loop.iter, nodes.Dict(values))
    is_stop = nodes.Compare(_INDEX0, [nodes.Operand("in", _hook("stops"))])
    skips = nodes.And(is_stop, _call("visit", nodes.Name("loop", "load")))
    loop.body.insert(0, nodes.If(skips, [nodes.Continue()], [], []))
    tree.set_lineno(1)
    return reads


def _outer_loops(body: Iterable[nodes.Node]) -> Iterator[nodes.For]:
    """Those that run at most once, and write straight to the output."""
    for node in body:
        if isinstance(node, nodes.For):
            yield node
        elif isinstance(node, nodes.If):
            yield from _outer_loops([*node.body, *node.elif_, *node.else_])


def _note(body: Iterable[nodes.Node], reads: Reads, in_main_loop: bool) -> None:
    """`in_main_loop`: here the name `loop` is the main loop's."""
    for node in body:
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop")) if in_main_loop:
                reads.is_bounded &= node.attr in _NEARBY
            case nodes.Name(name="loop"):
                reads.is_bounded &= not in_main_loop
            case nodes.Getitem(node=nodes.Name(name=name)) if (
                in_main_loop and name != "loop" and node.arg in _NEARBY_POSITIONS
            ):
                reads.nearby.add(name)
            case nodes.Name(name=name, ctx="load") | nodes.NSRef(name=name):
                reads.whole.add(name)
            case nodes.Filter(name="random") | nodes.Const(value="random"):
                reads.is_bounded = False
            case nodes.For():
                _note([node.iter, *filter(None, [node.test]), *node.else_], reads, in_main_loop)
                _note(node.body, reads, in_main_loop=False)
            case _:
                _note(node.iter_child_nodes(), reads, in_main_loop)


def _hook(name: str) -> nodes.Expr:
    return nodes.Getitem(nodes.Name(HOOKS, "load"), nodes.Const(name), "load")


def _call(name: str, *arguments: nodes.Node) -> nodes.Expr:
    return nodes.Call(_hook(name), list(arguments), [], None, None)
