"""The interface for asyncio. `blocking` describes each method."""

from collections.abc import AsyncIterator, Mapping
from typing import IO, Self, Unpack

from . import steps
from .server import Server
from .steps import OUTPUT_LIMIT, Handle, Place, Records, Stream, wait_for
from .values import CallOptions, Changes, Choice, Command, Event, Grants, Output, Path, Policy, Result, Verdict


class AsyncProcess:
    """A call that has started. Iterate over it for its output, which waits until it is read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[Output]:
        while not self._stream.has_ended:
            if any(output := await wait_for(self._stream.read())):
                yield output

    async def write(self, data: bytes | str) -> None:
        await wait_for(self._stream.write(steps.pieces(data), end=False))

    async def close_stdin(self) -> None:
        await wait_for(self._stream.write([], end=True))

    async def signal(self, number: int) -> None:
        await wait_for(self._stream.ask("signal", signal=number))

    async def resize(self, rows: int, columns: int) -> None:
        await wait_for(self._stream.ask("resize", rows=rows, columns=columns))

    async def kill(self) -> None:
        await wait_for(self._stream.ask("cancel"))

    async def wait(self, output_limit: int = OUTPUT_LIMIT) -> Result:
        with self._stream.closing():
            return await wait_for(self._stream.finish(Output(b"", b""), output_limit))


class AsyncSandbox:
    """As `Sandbox`. Cancelling a task kills the call that it waits for."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @classmethod
    async def create(
        cls, *, server: Server | Place | None = None, secrets: Mapping[str, str] | None = None, **policy: Unpack[Policy]
    ) -> Self:
        return cls(await wait_for(steps.create(server, policy, secrets)))

    @classmethod
    async def attach(cls, name: str, *, server: Server | None = None, secrets: Mapping[str, str] | None = None) -> Self:
        return cls(await wait_for(steps.attach(server, name, secrets)))

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def directory(self) -> str:
        return self._handle.directory

    @property
    def notes(self) -> list[str]:
        return self._handle.notes

    async def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        output_limit: int = OUTPUT_LIMIT,
        **options: Unpack[CallOptions],
    ) -> Result:
        return await wait_for(self._handle.run(command, input, output_limit, options))

    async def start(
        self, command: Command, *, terminal: tuple[int, int] | None = None, **options: Unpack[CallOptions]
    ) -> AsyncProcess:
        return AsyncProcess(await wait_for(self._handle.start(command, terminal, options)))

    async def read_file(self, path: Path, *, user: str | None = None) -> bytes:
        content = bytearray()
        await wait_for(self._handle.read_file(path, user, content.extend))
        return bytes(content)

    async def download(self, path: Path, into: IO[bytes], *, user: str | None = None) -> None:
        await wait_for(self._handle.read_file(path, user, into.write))

    async def write_file(self, path: Path, content: bytes | str | IO[bytes], *, user: str | None = None) -> None:
        await wait_for(self._handle.write_file(path, content, user))

    async def grant(self, **grants: Unpack[Grants]) -> list[str]:
        return await wait_for(self._handle.grant(grants))

    async def diff(self, **choice: Unpack[Choice]) -> Changes:
        return await wait_for(self._handle.diff(choice))

    async def apply(self, **choice: Unpack[Choice]) -> Changes:
        return await wait_for(self._handle.apply(choice))

    async def undo(self) -> Changes:
        return await wait_for(self._handle.undo())

    async def checkpoint(self, tag: str) -> list[str]:
        return await wait_for(self._handle.tell("checkpoint", tag=tag))

    async def restore(self, tag: str) -> list[str]:
        return await wait_for(self._handle.tell("restore", tag=tag))

    async def fork(self, count: int = 1, *, checkpoint: str | None = None) -> list[Self]:
        return [type(self)(handle) for handle in await wait_for(self._handle.fork(count, checkpoint))]

    async def events(self, *, follow: bool = False) -> AsyncIterator[Event]:
        records = Records()
        with Stream(self._handle.transport).closing() as stream:
            await wait_for(self._handle.open_log(stream, follow))
            while not stream.has_ended:
                for record in records.add(await wait_for(stream.read())):
                    yield record

    async def save_log(self, path: Path) -> None:
        await wait_for(self._handle.save_log(path))

    async def verify(self) -> Verdict:
        return await wait_for(self._handle.verify())

    async def stop(self) -> list[str]:
        return await wait_for(self._handle.end("stop"))

    async def close(self) -> None:
        await wait_for(self._handle.close())

    async def remove(self, *, force: bool = False) -> None:
        await wait_for(self._handle.end("remove", force=force))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
