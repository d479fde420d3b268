"""Bad programs, each with the message that it must get.

A case in `errors/*.txt` is a line `=== title`, the program, a line `---` and the message. A first line
`# given {...}` holds the example that it is run on. After a deliberate change, run this file as a script to write
the messages anew, and read the difference.
"""

import json
import re
from pathlib import Path

import pytest

import fgc

pytestmark = pytest.mark.usefixtures("interpreted")

FILES = sorted((Path(__file__).parent / "errors").glob("*.txt"))


def cases(path):
    return re.findall(r"^=== (.*)\n((?s:.*?))^---\n((?s:.*?))(?=^=== |\Z)", path.read_text(encoding="utf-8"), re.M)


def message(text):
    given = re.match(r"# given (.*)", text)
    try:
        fgc.compile(text).given(json.loads(given[1]) if given else {}).log_z(method="exact")
    except (fgc.Error, fgc.ModelWarning) as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


@pytest.mark.filterwarnings("error::fgc.ModelWarning")
@pytest.mark.parametrize(
    ("text", "expected"),
    [pytest.param(text, expected, id=title) for path in FILES for title, text, expected in cases(path)],
)
def test_a_bad_program_gets_its_message(text, expected):
    assert message(text) == expected.rstrip("\n") != "accepted"


def test_an_error_knows_its_place():
    with pytest.raises(fgc.ModelError) as caught:
        fgc.compile("var a: bool\r\n\r\n\tfactor: a + b")
    assert (caught.value.line, caught.value.column) == (3, 14)


if __name__ == "__main__":
    import warnings

    warnings.simplefilter("error", fgc.ModelWarning)
    for file in FILES:
        written = [f"=== {title}\n{text}---\n{message(text)}\n" for title, text, _ in cases(file)]
        file.write_text("\n".join(written), encoding="utf-8")
