"""What the example's command lines share."""
import sys
from collections.abc import Sequence


def in_any_case(words: Sequence[str] | None = None) -> list[str]:
    """The command line with the names of its flags in lower case. Values stay as they are."""
    parts = (word.partition("=") for word in (sys.argv[1:] if words is None else words))
    return [(name.lower() if name.startswith("--") else name) + sign + value for name, sign, value in parts]
