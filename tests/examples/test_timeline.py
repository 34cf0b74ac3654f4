import pytest

from .scripts import run_script


@pytest.mark.timeout(180)
def test_the_timeline_is_drawn_from_a_run_of_both_schedules(tmp_path):
    gpipe, alternating = run_script("docs/timeline.py", tmp_path / "timeline.png").stdout.splitlines()
    assert gpipe.endswith("F1 F2 F3 F4 F5 F6 F7 F8 B1 B2 B3 B4 B5 B6 B7 B8")
    assert alternating.endswith("F1 F2 F3 F4 B1 F5 B2 F6 B3 F7 B4 F8 B5 B6 B7 B8")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
