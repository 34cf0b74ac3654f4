"""What a pipeline needs of its client beyond the public calls."""

from ._client import GroupClient
from ._core.core import Core


def _is_launched(client: GroupClient) -> bool:
    return client._job is not None


def _peer_timeout(client: GroupClient) -> float:
    return client._settings.peer_timeout


def _job_scope(client: GroupClient) -> str | None:
    """What sets the client's launched job apart from others, if it may share its server with them."""
    return client._scope


def _make_expendable(client: GroupClient, *keys: str) -> None:
    """`close` then delivers on these keys only to a receiver that is there, and reports nothing lost or unread."""
    client._member.call(client._member.step_if_running, Core.make_expendable, keys)
