"""The error that stops a server from starting."""


class StartupError(Exception):
    """Stops start-up. The message is the one line that the operator sees: say what to do."""


def one_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a StartupError."""
    return " ".join(str(error).split())[:400] or type(error).__name__
