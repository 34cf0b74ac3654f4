import pytest

from .scripts import run_script


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_resumed_run_has_the_losses_of_an_uninterrupted_one():
    _, *rows, verdict = run_script("examples/resume.py").stdout.splitlines()
    uninterrupted, resumed = ([float(row.split()[column]) for row in rows] for column in (1, 2))
    assert len(rows) == 8
    assert resumed == uninterrupted
    assert resumed[-1] < resumed[0]
    assert verdict == "the losses are the same, bit for bit"
