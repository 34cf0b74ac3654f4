"""Reads the pages of the manual."""

import re

import pytest

from ..cluster.processes import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def numbered(examples):
    assert examples
    return pytest.mark.parametrize("code", examples, ids=[str(number) for number, _ in enumerate(examples, 1)])
