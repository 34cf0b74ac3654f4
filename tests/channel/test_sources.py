"""A build with the headers of a newer Python must run on 3.11, and these would compile without a word."""

import re
from pathlib import Path

import pytest

from tensorlink import _channel

TRAPS = {
    "a return that takes None, True or False to be immortal": r"(?<!#undef )\bPy_RETURN_",
    "a format with a length": r'(PyArg_Parse|Py_BuildValue|PyObject_Call)\w*\([^;"]*"[^"]*#',
}


@pytest.mark.parametrize("trap", TRAPS)
def test_no_source_has(trap):
    sources = list(Path(_channel.__file__).parent.glob("*.[ch]"))
    if not sources:
        pytest.skip("the C sources are not installed")
    assert [source.name for source in sources if re.search(TRAPS[trap], source.read_text())] == []
