"""Before Python 3.11.5, `(?:ab)*+` keeps an `a` that no `b` follows, and `(?>ab)*+` does not."""

import re
from pathlib import Path

import vyre_py as vy


def possessive_plain_groups(text):
    text, opened = re.sub(r"\[[^\]\n]*\]", "_", re.sub(r"\\.", "_", text)), []
    for match in re.finditer(r"\((?:\?>)?|\)(?:[*+?]\+)?", text):
        if match[0].startswith("("):
            opened.append(match)
        elif opened and (start := opened.pop())[0] == "(" and match[0] != ")":
            yield text[start.start() : match.end()]


def test_every_group_that_repeats_possessively_is_atomic():
    assert list(possessive_plain_groups(r"(?:a(?>b)++\))*+ (?:c)*")) == ["(?:a(?>b)++_)*+"]
    files = Path(vy.__file__).parent.rglob("*.py")
    assert [group for path in files for group in possessive_plain_groups(path.read_text("utf-8"))] == []
