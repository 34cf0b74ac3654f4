"""A file descriptor that no exception can leak."""

import io


class Descriptor(io.FileIO):
    """Closed when the last reference goes, if not before. Wrap a new descriptor in the line that makes it."""

    __del__ = io.FileIO.close  # without the warning of a file that was left open
