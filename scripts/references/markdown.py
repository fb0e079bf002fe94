"""What the references' layouts share."""

import inspect
from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *rest, ""])


def summary(documented: object) -> str:
    return first_paragraph(documented.__doc__ or "")


def first_paragraph(docstring: str) -> str:
    return " ".join(inspect.cleandoc(docstring).split("\n\n")[0].split())
