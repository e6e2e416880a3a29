"""What can go wrong. A command that fails is no error: its result has the status."""

import errno
from collections.abc import Mapping
from typing import Any


class ChockError(Exception):
    """Chock refused or failed. The message has the cause, and the remedy where there is one."""


class PolicyError(ChockError):
    """The policy is invalid, or grants something that is not there."""


class LayerError(ChockError):
    """A layer could not be applied or kept, so the command did not run or was ended."""

    layer: str | None = None


class StateError(ChockError):
    """The sandbox does not exist, exists already, or is not running."""


class DeniedError(ChockError):
    """The policy's approver did not allow the call."""


class ConflictError(ChockError):
    """Nothing was applied, as the project changed the same paths, or the sandbox changed after the last diff."""


class LostError(ChockError):
    """The server has gone, or the machine that it ran on. Its sandboxes have stopped."""


_KINDS: dict[str, type[ChockError]] = {
    "policy": PolicyError,
    "layer": LayerError,
    "state": StateError,
    "denied": DeniedError,
    "conflict": ConflictError,
    "lost": LostError,
}
# The server has Linux's numbers, which this machine may not.
_NUMBERS = {36: errno.ENAMETOOLONG, 40: errno.ELOOP, 122: errno.EDQUOT}


def from_failure(failure: Mapping[str, Any]) -> Exception:
    """A file in the sandbox gives the `OSError` that a local one would."""
    cause, message = failure["data"], failure["message"]
    if cause["kind"] == "file":
        return OSError(_NUMBERS.get(cause["errno"], cause["errno"]), message)
    error = _KINDS.get(cause["kind"], ChockError)(message)
    if isinstance(error, LayerError):
        error.layer = cause["layer"]
    return error
