"""The server of a launched job. The first rank that needs it starts it, and posts its whereabouts on the job's board.

A board outlives servers, restarts and whole jobs. So a post is believed only while its server answers, and is then
replaced by compare-and-set. Ranks that race each start a server, and the losers let go of theirs.
"""

import contextlib
import json
import logging
import os
import time

from tensorlink_server.sidecar import Hold, Whereabouts, hold_sidecar, start_sidecar
from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.home import HOME_VARIABLE

from ..._base.errors import LinkTimeout, TensorlinkError, log
from ..waits import WARN_AFTER
from .boards import FolderBoard, NotYet, StoreBoard, open_board
from .launchers import TORCHRUN, Job

_ANSWER_SECONDS = 15.0  # generous, because replacing a server that is only slow would split the job
_NOTED_SECONDS = 3.0  # for one that may be an earlier job's, on a host that has gone
_RETRY_SECONDS = 0.05

_posts: dict[Job, str] = {}  # remembered, because the store may end before this rank does


def find_job_server(job: Job, secret: bytes, timeout: float) -> Hold:
    """The server runs at least until the result is released."""
    if job.id is None:
        raise TensorlinkError(
            f"{job} cannot find the other ranks: set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port, "
            "with RANK and WORLD_SIZE, or set TENSORLINK_ADDRESS to a tensorlink-server"
        )
    if job in _posts:
        with contextlib.suppress(OSError):
            if hold := hold_sidecar(_parse(job, _posts[job]), _ANSWER_SECONDS):
                return hold
    began, has_warned = time.monotonic(), False
    while True:
        try:
            return _agree_on_server(job, secret)
        except NotYet as missing:
            if (waited := time.monotonic() - began) >= timeout:
                raise LinkTimeout(f"{job} timed out after {timeout:g} s waiting for {missing}") from None
            if waited >= WARN_AFTER and not has_warned:
                log.warning("%s has waited %g s for %s", job, WARN_AFTER, missing)
                has_warned = True
        time.sleep(_RETRY_SECONDS)


def advice_when_alone(job: Job) -> str:
    """For a wait that runs out while the client is linked to nobody."""
    cure = f"set {HOME_VARIABLE} to a folder that all ranks share"
    if job.is_on_one_host:
        if job.master is not None and job.master.is_loopback and job.launcher != TORCHRUN:
            cure += ", or on several hosts set MASTER_ADDR, on rank 0 too, to a name that all of them reach"
    else:
        cure = cure if job.master is None else "set MASTER_ADDR to a host that all nodes reach"
        cure += ", and let the nodes reach each other's ports through the firewall"
    return f"This is {job} and it is linked to no other rank. If they run and cannot find each other, {cure}."


def _agree_on_server(job: Job, secret: bytes) -> Hold:
    board = open_board(job)
    notes = _notes_of(job) if isinstance(board, StoreBoard) else None
    post = board.read()
    if not post and notes and _is_running(job, noted := notes.read()):
        post = board.replace("", noted)
    while not (post and (hold := _try_server(job, post))):
        bind, host = board.placement()
        with contextlib.ExitStack() as unless_chosen:
            own = start_sidecar(bind, secret)
            unless_chosen.callback(own.release)
            offer = json.dumps([host, *own.whereabouts[1:]])
            if (post := board.replace(post, offer)) == offer:
                unless_chosen.pop_all()
                hold = own._replace(whereabouts=_parse(job, post))
                log.info("rank %d started the job's server at %s", job.rank, hold.address)
                break
    _posts[job] = post
    if notes and (noted := notes.read()) != post:
        notes.replace(noted, post)
    return hold


def _notes_of(job: Job) -> FolderBoard | None:
    """The store may end with rank 0. A copy of the post lets that rank's replacement find the ranks that live on."""
    with contextlib.suppress(TensorlinkError, OSError):
        return FolderBoard(job) if job.rank == 0 else None
    return None


def _is_running(job: Job, post: str) -> bool:
    with contextlib.suppress(OSError):
        if hold := post and hold_sidecar(_parse(job, post), _NOTED_SECONDS):
            hold.release()
            return True
    return False


def _parse(job: Job, post: str) -> Whereabouts:
    try:
        host, port, door, token = json.loads(post)
        return Whereabouts(str(host or (job.master and job.master.host)), int(port), int(door), str(token))
    except (TypeError, ValueError):
        raise TensorlinkError(f"{job} cannot read where the job's server is; run one release on all ranks") from None


def _try_server(job: Job, post: str) -> Hold | None:
    """None if the server has ended."""
    whereabouts = _parse(job, post)
    try:
        return hold_sidecar(whereabouts, _ANSWER_SECONDS)
    except OSError as error:
        problem = (
            f"the job's server at {Address(whereabouts.host, whereabouts.port)} ({error}). Let the nodes reach each "
            "other's ports through the firewall, and set MASTER_ADDR and MASTER_PORT if they do not know that name"
        )
    # Only torchrun goes on without a node. On one host, the port has passed to a program that says nothing.
    if job.launcher != TORCHRUN and not job.is_on_one_host:
        raise NotYet(problem)
    has_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    level = logging.INFO if has_restarted or job.is_on_one_host else logging.WARNING
    log.log(level, "rank %d starts a new server, because it gets no answer from %s", job.rank, problem)
    return None
