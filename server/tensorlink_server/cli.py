"""The `tensorlink-server` command."""

import argparse
import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from .journal import Journal
from .lifetime import POLL_INTERVAL, WatchedServer
from .wire.addresses import DEFAULT_PORT, parse_address
from .wire.auth import SECRET_FILE_VARIABLE, SECRET_VARIABLE, add_secret_option, secret_from, server_security
from .wire.dialling import fetch_status
from .wire.home import create_secret
from .wire.version import __version__

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_CHECK_TIMEOUT = 3.0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.create_secret and not arguments.secret_file:
        parser.error("--create-secret needs --secret-file")
    try:
        (_check if arguments.check else _serve)(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorlink-server",
        description="Match tensorlink's senders and receivers by key.",
        epilog=f"Without --secret-file and ${SECRET_VARIABLE}, the secret is read from ${SECRET_FILE_VARIABLE}. "
        "Without any of them, the server admits only its own user.",
        allow_abbrev=False,
    )
    parser.add_argument("--bind", default=f"127.0.0.1:{DEFAULT_PORT}", metavar="HOST:PORT", help="default: %(default)s")
    add_secret_option(parser)
    parser.add_argument(
        "--create-secret", action="store_true", help="write a random secret to --secret-file, unless that exists"
    )
    parser.add_argument("--insecure", action="store_true", help="without a secret, admit anybody and listen anywhere")
    parser.add_argument("--once", action="store_true", help="exit when members have joined and all have gone")
    parser.add_argument(
        "--check", action="store_true", help="start no server; exit with 0 if one answers at --bind, else with 1"
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    # Blocked before any thread starts, so that `sigwait` is the only taker.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    logging.basicConfig(level=logging.INFO, handlers=[Journal()])
    if arguments.create_secret:
        create_secret(Path(arguments.secret_file))
    with WatchedServer(arguments.bind, secret=secret_from(arguments), insecure=arguments.insecure) as server:
        print(f"tensorlink-server listening on {server.address}", flush=True)
        if arguments.once:
            threading.Thread(target=_stop_when_deserted, args=(server,), daemon=True).start()
        signal.sigwait(_STOP_SIGNALS)


def _stop_when_deserted(server: WatchedServer) -> None:
    while not (server.has_had_members and server.is_empty):
        time.sleep(POLL_INTERVAL)
    os.kill(os.getpid(), signal.SIGTERM)


def _check(arguments: argparse.Namespace) -> None:
    address = parse_address(arguments.bind)
    if address.is_wildcard:
        address = address._replace(host="::1" if address.is_ipv6 else "127.0.0.1")
    fetch_status(address, server_security(secret_from(arguments)), _CHECK_TIMEOUT)
    print(f"tensorlink-server answers at {address}")
