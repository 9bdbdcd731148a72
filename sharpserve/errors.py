"""Errors whose message is written for the user, and is safe to show."""


class StartupError(Exception):
    """The server can't start. The message is one line that says what to do."""


class EvaluationError(Exception):
    """`eval` or `calibrate` can't continue. The message is one line that says what to do."""


class InvalidRequestError(ValueError):
    """A request is invalid. `param` names the invalid field."""

    def __init__(self, message: str, param: str | None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def escape_control_characters(text: str) -> str:
    """Returns `text` in a form that a terminal displays and does not interpret."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
