"""A project's way to the nodes, and its changes' way back. Both go through a sandbox on the driver's machine."""

import io
import os
from dataclasses import replace
from typing import Any, cast

import ray

from .. import steps
from ..errors import ChockError, ConflictError
from ..steps import OUTPUT_LIMIT, Handle, Steps
from ..values import Changes, Choice, Policy

VIEW_KEYS = ("project", "hide", "show", "credential")


def view_of(policy: Policy) -> Policy:
    """The keys that say what of the project a sandbox sees."""
    view = {key: value for key, value in policy.items() if key in VIEW_KEYS}
    return cast(Policy, view | {"project": os.path.realpath(policy["project"]), "toolchains": False})


def pack(view: Policy) -> Steps[Any]:
    """Packs it from inside, so that hidden files and git's tokens stay on this machine."""
    box, archive = (yield from steps.create(None, view, None)), io.BytesIO()
    try:
        with steps.Stream(box.transport).closing() as stream:
            command = ["tar", "--create", "--ignore-failed-read", "--warning=none", "."]
            first = stream.take((yield from stream.ask("run", sandbox=box.name, command=command)))
            yield from stream.drain(first, lambda output: archive.write(output.stdout))
    finally:
        box.transport.submit("release", {"sandbox": box.name})
    if stream.exit["status"] != 0:
        raise ChockError(
            f"cannot pack {view['project']}: tar failed or the project changed; see `chock log {box.name}`"
        )
    return ray.put(archive.getvalue())


def replay(view: Policy, remote: Changes, choice: Choice) -> Steps[tuple[Handle, Changes]]:
    """A node's patch is as hostile as its sandbox. So it is applied in another, whose own apply has the usual guards."""
    box = yield from steps.create(None, view, None)
    try:
        ran = yield from box.run(
            ["git", "apply", "--allow-empty", "--whitespace=nowarn"], remote.patch, OUTPUT_LIMIT, {}
        )
        if ran.status != 0:
            raise ConflictError(
                f"the changes do not fit the project as it is now: {ran.stderr.decode(errors='replace')}"
            )
        applied = yield from box.apply(choice)
    finally:
        box.transport.submit("release", {"sandbox": box.name})
    notes = ["from a node come files, and no commits; name a held file in `paths` to take it", *applied.notes]
    return box, replace(applied, held=sorted({*remote.held, *applied.held}), notes=notes)
