"""One exception for each of the library's statuses. Their messages are the library's."""

import re


class Error(Exception):
    """Any failure inside dovetail."""


class InputError(Error, ValueError):
    """A malformed file, order or option."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class InfeasibleError(Error):
    """The memory limit was not met."""


class OutOfMemoryError(Error, MemoryError):
    """dovetail itself ran out of memory."""


_BY_STATUS: dict[int, type[Error]] = {
    1: InputError,
    2: FileError,
    3: OutOfMemoryError,
    4: InfeasibleError,
}


def error_for(status: int, message: str) -> Error:
    """The exception for a dt_status. A traceback prints it, so control characters become '?'."""
    return _BY_STATUS.get(status, Error)(re.sub(r"[\x00-\t\x0b-\x1f\x7f-\x9f]", "?", message))
