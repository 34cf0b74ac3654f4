"""NCCL as a transport: whether a client can use it, and how it is added to a link."""

from tensorlink_server.wire.protocol import MemberInfo

from .._base.settings import Settings
from .._base.stats import Route
from .._links.base import Link
from .._links.reactor import Reactor
from .._links.table import DEVICE_TRANSPORT
from .cuda import find_cuda
from .guards import confine_captures
from .link import DeviceLink
from .nccl import blocking_setting


class DeviceTransport:
    def __init__(self, settings: Settings) -> None:
        self.cuda = find_cuda(settings.device)
        self.obstacle = self._find_obstacle(settings)  # why this client cannot use NCCL
        if self.obstacle is None:
            confine_captures()  # now, because a peer may connect at any time

    def wrap(self, loop: Reactor, link: Link, own: MemberInfo, other: MemberInfo) -> Link:
        """A link that takes CUDA tensors too, if this client has a GPU."""
        obstacle = self.obstacle
        if self.cuda is None:
            link.device_route = Route(link.route.transport, obstacle)
            return link
        if obstacle is None and DEVICE_TRANSPORT not in other.transports:
            obstacle = f"{other.name!r} has no GPU or no NCCL library, does not allow NCCL, or sets NCCL_COMM_BLOCKING"
        may_stage = (DEVICE_TRANSPORT,) not in (own.transports, other.transports)
        return DeviceLink(loop, link, self.cuda, int(own.id > other.id), obstacle, may_stage)

    def _find_obstacle(self, settings: Settings) -> str | None:
        if self.cuda is None:
            return "this process sees no GPU"
        if isinstance(self.cuda.nccl, str):
            return self.cuda.nccl
        if settings.encrypt:
            return "NCCL cannot encrypt, and encrypt=True"
        if settings.device is not None and settings.device.type != "cuda":
            return f"this client takes CUDA tensors on {str(settings.device)!r}"
        if DEVICE_TRANSPORT not in settings.transports:
            return "this client's transport= leaves it out"
        return blocking_setting()
