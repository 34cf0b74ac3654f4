"""What pyproject.toml cannot say: the optional accelerator, and the paths of an editable install."""

import sysconfig
import tempfile
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

ACCELERATOR = Extension(
    "tensorlink._channel.native",
    sources=sorted(glob("tensorlink/_channel/*.c")),
    depends=sorted(glob("tensorlink/_channel/*.h")),  # which also puts them in the sdist
    extra_compile_args=["-std=c11", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)


class BuildPy(build_py):
    """Puts both package roots on the path of an editable install.

    setuptools would use only an import hook, which type checkers cannot follow, and any folder named tensorlink hides.
    """

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            site_packages = Path(self.get_finalized_command("install").install_lib)
            (site_packages / "tensorlink_roots.pth").write_text(f"{ROOT}\n{ROOT / 'server'}\n")


# In build/, the files of an earlier build would get into the wheel.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        cmdclass={"build_py": BuildPy},
        ext_modules=[ACCELERATOR] if HAS_STABLE_ABI else [],
        options={
            "build": {"build_base": scratch},
            "bdist_wheel": {"py_limited_api": "cp311"} if HAS_STABLE_ABI else {},  # as Py_LIMITED_API in native.h
        },
    )
