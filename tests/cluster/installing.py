"""Fresh virtual environments, which borrow the declared dependencies from this one rather than download torch."""

import importlib.metadata
import os
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

from ..support.helpers import QUICK_IMPORTS
from .processes import run


def declared(project, extras=()):
    table = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    return table["dependencies"] + [each for extra in extras for each in table["optional-dependencies"][extra]]


def needed_to_build(project):
    return tomllib.loads((project / "pyproject.toml").read_text())["build-system"]["requires"]


def pip(*arguments, variables=(), **options):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return run(sys.executable, "-m", "pip", *arguments, env=inherited | dict(variables), **options)


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.bin = folder, folder / "bin"
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(self.bin), os.defpath]),
            "PYTHONPATH": str(QUICK_IMPORTS),
            "TENSORLINK_HOME": str(folder / "own"),
        }
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self._borrowed = set()

    def borrow(self, requirements, extras=()):
        """Link these distributions and what they need, and nothing else: an undeclared import fails."""
        for requirement in map(Requirement, requirements):
            wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
            if wanted and str(requirement) not in self._borrowed:
                self._borrowed.add(str(requirement))
                distribution = importlib.metadata.distribution(requirement.name)
                # Else pip would install another version through the links.
                assert requirement.specifier.contains(distribution.version, prereleases=True), requirement
                for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                    if not (self._packages / entry).exists():
                        (self._packages / entry).symlink_to(distribution.locate_file(entry))
                self.borrow(distribution.requires or (), requirement.extras)

    def install(self, *arguments, **options):
        pip("--python", self.bin / "python", "install", *arguments, **options)

    def run(self, *command):
        """Far from the checkout, which is on no path."""
        return run(*command, env=self.variables, cwd=self.folder)
