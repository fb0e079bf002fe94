"""Rewrites the parts of the docs that come from the code; with --check, fails if they are stale."""

import re
import sys
from pathlib import Path

from references import adapters, api, commands, limits, tensorflow

DOCS = Path(__file__).resolve().parent.parent / "docs"

# In the order of each page's markers.
PARTS = {
    "api.md": [api.names, adapters.names],
    "commands.md": [commands.commands, commands.serve_flags, commands.client_flags],
    "limits.md": [limits.fixed, limits.for_tensorflow],
    "tensorflow.md": [tensorflow.ops],
}


def rewritten(page: str) -> str:
    first, *rest = re.split(r"(?s)<!-- generated -->.*?<!-- end -->", (DOCS / page).read_text())
    parts = zip(PARTS[page], rest, strict=True)
    return first + "".join(f"<!-- generated -->\n{part()}\n<!-- end -->{after}" for part, after in parts)


if __name__ == "__main__":
    stale = {page: text for page in PARTS if (text := rewritten(page)) != (DOCS / page).read_text()}
    if sys.argv[1:] == ["--check"]:
        sys.exit(f"stale references in {', '.join(stale)}; run `make references`" if stale else 0)
    for page, text in stale.items():
        (DOCS / page).write_text(text)
