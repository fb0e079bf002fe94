"""Each module writes parts of the docs from the code."""
