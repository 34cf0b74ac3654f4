"""Follows a Dockerfile without an engine: its files go to a folder, and its packages to a virtual environment.

It knows only what this project's Dockerfiles use, and fails on anything else.
"""

import json
import re
import shlex
import shutil

from .installing import Environment, declared

# Docker's defaults, but for one right: to read the interpreter, which may be in root's home.
_AS_USER = """
mount -t tmpfs tmpfs /run; mkdir -p "$2"; mount --bind -o "$3" "$1" "$2"; user=$4; shift 4
exec setpriv --reuid $user --regid $user --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
"""


class Image:
    def __init__(self, context, dockerfile, folder):
        self.environment = Environment(folder / "venv")
        self.user, self.health_check, self.default_command = 0, None, None
        self.owners = {}
        self._context, self._folder = context, folder
        self._directory, self._user_name = folder, "root"
        for line in (context / dockerfile).read_text().splitlines():
            if line and not line.startswith("#"):
                instruction, _, rest = line.partition(" ")
                getattr(self, f"_{instruction.lower()}")(rest)

    def start(self, host, command, variables, volume, target, read_only):
        if not any(volume.iterdir()):
            shutil.chown(volume, self.owners.get(target, 0))
        home = self._folder / "home"
        mounting = [volume, target, "ro" if read_only else "rw", self.user]
        variables = self.environment.variables | {"HOME": str(home), "TMPDIR": str(home)} | variables
        assignments = [f"{name}={value}" for name, value in (variables | {"LOGNAME": self._user_name}).items()]
        contained = ["unshare", "--mount", "sh", "-ec", _AS_USER, "sh", *mounting, "env", "-i", *assignments]
        return host.start(*contained, *command, cwd=self._directory)

    def _from(self, name):
        assert re.fullmatch(r"python:3\.\d+-slim", name)

    def _workdir(self, path):
        self._directory = self._folder / path.lstrip("/")
        self._directory.mkdir()

    def _copy(self, arguments):
        *sources, target = arguments.split()
        for source in sources:
            assert f"!{source}" in (self._context / ".dockerignore").read_text().splitlines()
            if (self._context / source).is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(self._context / source, self._directory / target, ignore=ignore)
            else:
                (self._directory / target).mkdir(exist_ok=True)
                shutil.copy(self._context / source, self._directory / target)

    def _run(self, script):
        for command in script.split("&&"):
            match shlex.split(command):
                case ["pip", "install", *options, project] if project.startswith("."):
                    self.environment.borrow(declared(self._directory, re.findall(r"\w+", project)))
                    self.environment.install(*options, project, cwd=self._directory)
                case ["pip", "install", *_, requirement]:
                    self.environment.borrow([requirement.partition("==")[0]])
                case ["useradd", "--uid", uid, "--create-home", name]:
                    self._user_name = name
                    (self._folder / "home").mkdir()
                    shutil.chown(self._folder / "home", int(uid))
                case ["install", "-d", "-o", uid, "-m", _, path]:
                    self.owners[path] = int(uid)
                case _:
                    raise NotImplementedError(command)

    def _user(self, uid):
        self.user = int(uid)

    def _healthcheck(self, arguments):
        self.health_check = json.loads(arguments.partition("CMD")[2])

    def _cmd(self, arguments):
        self.default_command = json.loads(arguments)
