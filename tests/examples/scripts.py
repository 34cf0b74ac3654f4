import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_script(path, *arguments, cwd=None):
    """Runs a script of the repository as a user would."""
    command = [sys.executable, ROOT / path, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and "TensorlinkWarning" not in done.stderr, done.stderr
    return done
