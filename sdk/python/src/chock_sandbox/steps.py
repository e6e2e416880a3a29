"""Each operation, written once for the blocking and the asyncio form.

An operation is a generator. It yields the future of each request, and is sent the response.
"""

import asyncio
import itertools
import json
import os
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import IO, Any, Self, TypeVar

from .errors import from_failure
from .server import Json, Server, Transport, shared
from .values import CallOptions, Changes, Choice, Command, Event, Grants, Output, Path, Policy, Result, Verdict

T = TypeVar("T")
Steps = Generator[Future[Json], Json, T]

PIECE_BYTES = 1 << 20
OUTPUT_LIMIT = 64 << 20

_stream_ids = itertools.count()


def block_on(steps: Steps[T]) -> T:
    try:
        future = next(steps)
        while True:
            future = steps.send(future.result())
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        # After Ctrl-C, this ends the call.
        steps.close()


async def wait_for(steps: Steps[T]) -> T:
    try:
        future = next(steps)
        while True:
            future = steps.send(await asyncio.wrap_future(future))
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        steps.close()


def result_of(response: Json) -> Json:
    if "error" in response:
        raise from_failure(response["error"])
    result: Json = response["result"]
    return result


def ask(transport: Transport, method: str, **params: object) -> Steps[Json]:
    return result_of((yield transport.submit(method, params)))


def as_keys(policy: Mapping[str, Any]) -> Json:
    keys = {key: value for key, value in policy.items() if value is not None}
    if isinstance(keys.get("env"), Mapping):
        keys["env"] = [f"{name}={value}" for name, value in keys["env"].items()]
    return keys


def secrets_for(policy: Policy, given: Mapping[str, str] | None) -> dict[str, str]:
    """The values are this process's as they are now, wherever and whenever the server started."""
    rules = policy.get("secret", [])
    names = {rule.partition("@")[0] for rule in ([rules] if isinstance(rules, str) else rules)}
    return {name: os.environ[name] for name in names if name in os.environ} | dict(given or {})


def pieces(content: bytes | str | IO[bytes]) -> Iterator[bytes]:
    if isinstance(content, str):
        return pieces(content.encode())
    if isinstance(content, bytes | bytearray):
        return (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))
    return iter(lambda: content.read(PIECE_BYTES), b"")


class Stream:
    """A call, a file, a patch or a log, on the server. What is not read holds its writer back."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.id = next(_stream_ids)
        self.has_ended = False
        self.exit: Json = {}

    def ask(self, method: str, **params: object) -> Steps[Json]:
        return ask(self.transport, method, stream=self.id, **params)

    def take(self, chunk: Json) -> Output:
        self.has_ended, self.exit = chunk["last"], chunk["exit"]
        return Output(b64decode(chunk["stdout"]), b64decode(chunk["stderr"]))

    def read(self, gather: bool = False) -> Steps[Output]:
        return self.take((yield from self.ask("read", gather=gather)))

    def write(self, content: Iterable[bytes], end: bool) -> Steps[None]:
        for piece in content:
            yield from self.ask("write", data=b64encode(piece).decode())
        if end:
            yield from self.ask("write", end=True)

    def feed(self, content: Iterator[bytes]) -> None:
        """Writes it all without waiting, since the call may not read until its output is taken."""
        piece = next(content, b"")
        sent = self.transport.submit("write", {"stream": self.id, "data": b64encode(piece).decode(), "end": not piece})

        def go_on(done: Future[Json]) -> None:
            if piece and "error" not in done.result():
                self.feed(content)

        sent.add_done_callback(go_on)

    def drain(self, first: Output, take: Callable[[Output], object]) -> Steps[None]:
        take(first)
        while not self.has_ended:
            take((yield from self.read(gather=True)))

    def finish(self, first: Output, limit: int) -> Steps[Result]:
        kept = (bytearray(), bytearray())
        is_truncated = False

        def keep(output: Output) -> None:
            nonlocal is_truncated
            for whole, piece in zip(kept, output, strict=True):
                whole += piece
                is_truncated |= len(whole) > limit
                del whole[: max(0, len(whole) - limit)]

        yield from self.drain(first, keep)
        end = self.exit
        stdout, stderr = bytes(kept[0]), bytes(kept[1])
        return Result(end["status"], stdout, stderr, end["timed_out"], end["signal"], end["notes"], is_truncated)

    def close(self) -> None:
        if not self.has_ended:
            self.transport.submit("close", {"stream": self.id})

    @contextmanager
    def closing(self) -> Iterator[Self]:
        try:
            yield self
        finally:
            self.close()


class Records:
    """Cuts a log's bytes into records."""

    def __init__(self) -> None:
        self._rest = b""

    def add(self, output: Output) -> list[Event]:
        *lines, self._rest = (self._rest + output.stdout).split(b"\n")
        return [json.loads(line) for line in lines]


class Handle:
    """One sandbox on one server."""

    def __init__(self, transport: Transport, opened: Json) -> None:
        self.transport = transport
        self.name: str = opened["sandbox"]
        self.directory: str = opened["directory"]
        self.notes: list[str] = opened["notes"]

    def ask(self, method: str, **params: object) -> Steps[Json]:
        return ask(self.transport, method, sandbox=self.name, **params)

    def tell(self, method: str, **params: object) -> Steps[list[str]]:
        notes: list[str] = (yield from self.ask(method, **params))["notes"]
        return notes

    def _open(self, stream: Stream, method: str, **params: object) -> Steps[Output]:
        return stream.take((yield from stream.ask(method, sandbox=self.name, **params)))

    def _call(self, stream: Stream, command: Command, options: CallOptions, **more: object) -> Steps[Output]:
        given = {key: value for key, value in options.items() if value is not None}
        return self._open(
            stream, "run", command=command if isinstance(command, str) else list(command), **given, **more
        )

    def run(self, command: Command, stdin: bytes | str | None, limit: int, options: CallOptions) -> Steps[Result]:
        with Stream(self.transport).closing() as stream:
            first = yield from self._call(stream, command, options, stdin=bool(stdin), gather=not stdin)
            if stdin:
                stream.feed(pieces(stdin))
            return (yield from stream.finish(first, limit))

    def start(self, command: Command, terminal: tuple[int, int] | None, options: CallOptions) -> Steps[Stream]:
        stream = Stream(self.transport)
        try:
            yield from self._call(stream, command, options, stdin=True, terminal=terminal)
        except BaseException:
            stream.close()
            raise
        return stream

    def read_file(self, path: Path, user: str | None, take: Callable[[bytes], object]) -> Steps[None]:
        with Stream(self.transport).closing() as stream:
            first = yield from self._open(stream, "read_file", path=path, user=user)
            yield from stream.drain(first, lambda output: take(output.stdout))

    def write_file(self, path: Path, content: bytes | str | IO[bytes], user: str | None) -> Steps[None]:
        with Stream(self.transport).closing() as stream:
            first = yield from self._open(stream, "write_file", path=path, user=user)
            yield from stream.write(pieces(content), end=True)
            yield from stream.drain(first, lambda _: None)

    def open_log(self, stream: Stream, follow: bool) -> Steps[Output]:
        return self._open(stream, "log", follow=follow)

    def save_log(self, path: Path) -> Steps[None]:
        with Stream(self.transport).closing() as stream, open(path, "wb") as file:
            first = yield from self.open_log(stream, follow=False)
            yield from stream.drain(first, lambda output: file.write(output.stdout))

    def verify(self) -> Steps[Verdict]:
        verdict = yield from self.ask("verify")
        return Verdict(verdict["status"], verdict["records"], verdict["reason"])

    def grant(self, grants: Grants) -> Steps[list[str]]:
        return self.tell("grant", policy=as_keys(grants), directory=_directory_for(self.transport))

    def diff(self, choice: Choice) -> Steps[Changes]:
        patch = bytearray()
        with Stream(self.transport).closing() as stream:
            summary = yield from stream.ask("diff", sandbox=self.name, choice=choice)
            yield from stream.drain(Output(b"", b""), lambda output: patch.extend(output.stdout))
        return _changes(summary, bytes(patch))

    def apply(self, choice: Choice) -> Steps[Changes]:
        return _changes((yield from self.ask("apply", choice=choice)))

    def undo(self) -> Steps[Changes]:
        return _changes((yield from self.ask("undo")))

    def fork(self, count: int, tag: str | None) -> Steps[list["Handle"]]:
        made = yield from self.ask("fork", count=count, tag=tag)
        return [Handle(self.transport, fork | {"notes": made["notes"] + fork["notes"]}) for fork in made["forks"]]

    def end(self, method: str, **params: object) -> Steps[list[str]]:
        """For `stop`, `release` and `remove`."""
        return self.tell(method, **params)

    def close(self) -> Steps[None]:
        self.notes += yield from self.end("release")


class Place(ABC):
    """Where sandboxes are made, if not on one server."""

    @abstractmethod
    def create(self, policy: Policy, secrets: dict[str, str]) -> Steps[Handle]: ...


def _changes(summary: Json, patch: bytes = b"") -> Changes:
    return Changes(summary["changed"], summary["held"], summary["conflicts"], summary["notes"], patch)


def _directory_for(transport: Transport) -> str | None:
    return os.getcwd() if isinstance(transport, Server) and transport.is_local else None


def create_on(transport: Transport, policy: Mapping[str, Any], secrets: dict[str, str]) -> Steps[Json]:
    params = {"policy": {"processes": "shared"} | as_keys(policy), "secrets": secrets}
    response = transport.submit("create", params | {"directory": _directory_for(transport)})
    try:
        return result_of((yield response))
    except GeneratorExit:
        # The caller has given up. The sandbox still starts, and nobody else would end it.
        response.add_done_callback(lambda done: _release_unwanted(transport, done.result()))
        raise


def _release_unwanted(transport: Transport, response: Json) -> None:
    if "result" in response:
        transport.submit("release", {"sandbox": response["result"]["sandbox"]})


def create(server: Server | Place | None, policy: Policy, given: Mapping[str, str] | None) -> Steps[Handle]:
    secrets = secrets_for(policy, given)
    if isinstance(server, Place):
        return (yield from server.create(policy, secrets))
    server = server or shared()
    return Handle(server, (yield from create_on(server, policy, secrets)))


def attach(server: Server | None, name: str, secrets: Mapping[str, str] | None) -> Steps[Handle]:
    server = server or shared()
    return Handle(server, (yield from ask(server, "attach", sandbox=name, secrets=dict(secrets or {}))))
