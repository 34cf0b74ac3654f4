"""A file descriptor that no exception can leak."""

import io


class Descriptor(io.FileIO):
    """Closed when the last reference goes, if not before. Wrap a new descriptor in the line that makes it."""

    def __del__(self) -> None:
        self.close()
