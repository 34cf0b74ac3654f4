"""The `tensorlink-server` command."""

import argparse
import logging
import signal
from collections.abc import Sequence

from .addresses import DEFAULT_PORT
from .auth import SECRET_VARIABLE, read_secret
from .serving import GroupServer
from .version import __version__

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def add_secret_option(parser: argparse.ArgumentParser) -> None:
    """There is no option for the secret itself, because every user of a machine can read command lines."""
    parser.add_argument(
        "--secret-file", metavar="PATH", help=f"read the secret from a file (default: ${SECRET_VARIABLE})"
    )


def secret_from(arguments: argparse.Namespace) -> bytes | None:
    return read_secret(arguments.secret_file) if arguments.secret_file else None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tensorlink-server",
        description="Match tensorlink's senders and receivers by key.",
        allow_abbrev=False,
    )
    parser.add_argument("--bind", default=f"127.0.0.1:{DEFAULT_PORT}", metavar="HOST:PORT", help="default: %(default)s")
    add_secret_option(parser)
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback without a secret")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(name)s: %(message)s")

    # Blocked before any thread starts, so that `sigwait` is the only taker.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        server = GroupServer(arguments.bind, secret=secret_from(arguments), insecure=arguments.insecure)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    with server:
        print(f"tensorlink-server listening on {server.address}", flush=True)
        signal.sigwait(_STOP_SIGNALS)
    return 0
