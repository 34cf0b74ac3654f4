import pytest

from .scripts import run_script


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_the_timeline_is_drawn_from_a_run_of_every_schedule(tmp_path):
    lines = run_script("docs/timeline.py", tmp_path / "timeline.png").stdout.splitlines()
    gpipe, alternating, interleaved, zero_bubble = lines
    assert gpipe.endswith("F0 F1 F2 F3 F4 F5 F6 F7 B0 B1 B2 B3 B4 B5 B6 B7")
    assert alternating.endswith("F0 F1 F2 F3 B0 F4 B1 F5 B2 F6 B3 F7 B4 B5 B6 B7")
    assert "ran F0 F1 F2 F3 F0 F1 F2 F3 F4 F5 F6 B0 F7 " in interleaved
    assert zero_bubble.partition(";")[2] == alternating.partition(";")[2]  # the first stage splits no pass
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
