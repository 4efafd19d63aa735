"""Things about the data or the fit that a reader of the result should know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A diagnostic of the data or the model.

    Attributes:
        code: An identifier, such as "separation".
        message: What was found.
        remedy: What to do about it, or an empty string.
    """

    code: str
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()
