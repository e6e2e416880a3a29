"""What goes into a sandbox's methods, and what comes out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

Path = str | os.PathLike[str]
Command = str | Sequence[str]
"""A line for the sandbox's shell, or a program and its arguments."""
Event = dict[str, Any]
"""A record of the audit log. `chock log --schema` describes it."""


class Grants(TypedDict, total=False):
    """The keys that a running sandbox takes."""

    read: Sequence[Path]
    write: Sequence[Path]
    env: Mapping[str, str] | Sequence[str]
    allow: Sequence[str]
    deny: Sequence[str]
    resolve: Sequence[str]


class Policy(Grants, total=False):
    """The keys of `chock.toml`, with `_` for `-`. `policy` names such a file."""

    policy: Path
    driver: Literal["native", "microvm"]
    trace: Literal["ebpf", "syscall", "off"]
    boot: Literal["snapshot", "cold"]
    image: str
    user: str
    project: Path
    no_project: bool
    name: str
    workspace: Literal["overlay", "copy"]
    in_place: bool
    processes: Literal["separate", "shared"]
    home: str
    hide: Sequence[str]
    show: Sequence[str]
    credential: Sequence[str]
    device: Sequence[Path]
    approve: str
    approve_timeout: str | int
    approve_for: Literal["all", "hosts"]
    toolchains: bool
    debug: bool
    memory: str
    pids: int
    cpus: float
    disk: str
    files: int
    timeout: str | int
    audit: Path
    keep_logs: str
    publish: Sequence[int]
    secret: Sequence[str]
    secret_from: Sequence[str]
    secret_request: Sequence[str]
    proxy: str
    proxy_credentials: str
    no_proxy: Sequence[str]
    ca_file: Sequence[Path]


class CallOptions(TypedDict, total=False):
    cwd: Path | None
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | None
    """In seconds. It cannot extend the policy's."""


class Choice(TypedDict, total=False):
    """As the options of `chock diff` and `chock apply`."""

    paths: Sequence[Path]
    ignored: bool
    held: bool
    skip_conflicts: bool


class Output(NamedTuple):
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class Result:
    status: int
    """The command's own; 128 plus the signal that ended it; or 124 for a time-out."""
    stdout: bytes
    stderr: bytes
    timed_out: bool
    signal: int | None
    notes: list[str]
    """What the sandbox refused or cut short. They are for the operator, as one may name a path of the host's."""
    truncated: bool
    """Whether an output went past the limit. Its end is kept."""


@dataclass(frozen=True)
class Changes:
    changed: list[str]
    held: list[str]
    """Files that the host would run by itself. They are applied only if they are named."""
    conflicts: list[str]
    notes: list[str]
    patch: bytes = b""
    """From `diff`."""


@dataclass(frozen=True)
class Verdict:
    status: Literal["sealed", "unsealed", "tampered"]
    records: int
    reason: str | None
