"""The one refusal."""

from .. import TensorlinkError


class SplitError(TensorlinkError):
    """The split model might not give the unsplit model's result. The message names the module."""

    __module__ = "tensorlink.pipeline"


def label(name: str) -> str:
    return repr(name) if name else "the model"
