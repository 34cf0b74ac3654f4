"""The arguments of `tensorlink status` and `tensorlink doctor`."""

import argparse
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensorlink_server.wire.addresses import ADDRESS_VARIABLE, parse_address
from tensorlink_server.wire.auth import add_secret_option, secret_from, server_security
from tensorlink_server.wire.dialling import fetch_status
from tensorlink_server.wire.relay import fetch_relayed_status
from tensorlink_server.wire.version import __version__

from .status import render_status

_WATCH_INTERVAL = 1.0
_SERVER_TIMEOUT = 5.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tensorlink", description="Look into a running job, or into this installation."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    status = commands.add_parser(
        "status", help="show a server's groups, members, keys, rates, backlogs and waits", allow_abbrev=False
    )
    status.add_argument("address", nargs="?", metavar="ADDRESS", help=f"default: ${ADDRESS_VARIABLE}")
    status.add_argument(
        "--pid", type=int, help="ask through this process of the job, in place of an address and a secret"
    )
    status.add_argument("--watch", action="store_true", help="repeat every second, until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument(
        "--timeout", type=float, default=_SERVER_TIMEOUT, metavar="SECONDS", help="default: %(default)s"
    )
    add_secret_option(status)
    status.set_defaults(run=_status)
    doctor = commands.add_parser("doctor", help="report versions, GPUs and working transports", allow_abbrev=False)
    doctor.add_argument("address", nargs="?", metavar="ADDRESS", help=f"a server to try (default: ${ADDRESS_VARIABLE})")
    add_secret_option(doctor)
    doctor.set_defaults(run=_doctor)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 0
    except (OSError, ValueError) as error:
        print(f"tensorlink: {error}", file=sys.stderr)
        return 1


def _doctor(arguments: argparse.Namespace) -> int:
    from .doctor import examine  # here, because it imports torch, which `status` does without

    for subject, finding in examine():
        print(f"{subject:<11}  {finding}", flush=True)
    if given := arguments.address or os.environ.get(ADDRESS_VARIABLE):
        address = parse_address(given)
        status = fetch_status(address, server_security(secret_from(arguments)), _SERVER_TIMEOUT)
        members = sum(len(group["members"]) for group in status["groups"])
        print(f"{'server':<11}  {address} answers, and has {members} member(s)")
    return 0


def _source_of_status(arguments: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    if not arguments.timeout > 0:
        raise ValueError("--timeout must be above 0")
    if arguments.pid is not None:
        if arguments.address:
            raise ValueError("give the server's address or --pid, not both")
        return functools.partial(fetch_relayed_status, arguments.pid, arguments.timeout)
    given = arguments.address or os.environ.get(ADDRESS_VARIABLE)
    if not given:
        raise ValueError(f"give the server's address, or set {ADDRESS_VARIABLE}")
    secret = server_security(secret_from(arguments))
    return functools.partial(fetch_status, parse_address(given), secret, arguments.timeout)


def _status(arguments: argparse.Namespace) -> int:
    fetch = _source_of_status(arguments)
    redraw = _CLEAR_SCREEN if arguments.watch and not arguments.json and sys.stdout.isatty() else ""
    while True:
        try:
            status = fetch()
            print(redraw + (json.dumps(status) if arguments.json else render_status(status)), flush=True)
        except ConnectionError as error:
            if not arguments.watch or isinstance(error, BrokenPipeError):
                raise
            print(f"{redraw}tensorlink: {error}", file=sys.stderr)  # it may be restarting
        if not arguments.watch:
            return 0
        time.sleep(_WATCH_INTERVAL)
