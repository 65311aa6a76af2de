"""What a reply is made of, in the order that the model wrote it."""

from msgspec import Struct


class Text(Struct):
    """More of the answer."""

    text: str


class Reasoning(Struct):
    text: str


class CallStart(Struct):
    index: int
    """The call's position among the reply's calls."""
    id: str
    name: str


class Arguments(Struct):
    """More of the JSON arguments of the call that started last."""

    index: int
    text: str


class CallEnd(Struct):
    """The call's arguments are whole. A call that is cut off or broken has no end."""

    index: int


Event = Text | Reasoning | CallStart | Arguments | CallEnd
Piece = Text | Reasoning | Arguments
"""More of something that has begun, which is what nearly every token is."""
