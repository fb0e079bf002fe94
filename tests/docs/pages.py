"""The manual's pages, and the code in them."""

import re
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGES = {path.name: path for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}
NOT_RUN = "# Not run by the tests: "


@dataclass(frozen=True)
class Block:
    language: str
    code: str

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.code.startswith(NOT_RUN)

    @property
    def commands(self):
        return [line for line in self.code.replace("\\\n", "").splitlines() if line and not line.startswith("#")]


def blocks_of(page):
    return [Block(*found) for found in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", PAGES[page].read_text())]


def python_of(page):
    return "\n".join(block.code for block in blocks_of(page) if block.language == "python")
