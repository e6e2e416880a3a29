"""The blocking interface. Several threads may share a sandbox."""

from collections.abc import Iterator, Mapping
from typing import IO, Self, Unpack

from . import steps
from .server import Server
from .steps import OUTPUT_LIMIT, Handle, Place, Records, Stream, block_on
from .values import CallOptions, Changes, Choice, Command, Event, Grants, Output, Path, Policy, Result, Verdict


class Process:
    """A call that has started. Iterate over it for its output, which waits until it is read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Output]:
        while not self._stream.has_ended:
            if any(output := block_on(self._stream.read())):
                yield output

    def write(self, data: bytes | str) -> None:
        """Returns once the call has taken it."""
        block_on(self._stream.write(steps.pieces(data), end=False))

    def close_stdin(self) -> None:
        block_on(self._stream.write([], end=True))

    def signal(self, number: int) -> None:
        """Signals its process group. The number is Linux's."""
        block_on(self._stream.ask("signal", signal=number))

    def resize(self, rows: int, columns: int) -> None:
        block_on(self._stream.ask("resize", rows=rows, columns=columns))

    def kill(self) -> None:
        """Ends all of its processes."""
        block_on(self._stream.ask("cancel"))

    def wait(self, output_limit: int = OUTPUT_LIMIT) -> Result:
        """The result has the output that was not read yet. Its input stays open."""
        with self._stream.closing():
            return block_on(self._stream.finish(Output(b"", b""), output_limit))


class Sandbox:
    """A throwaway copy of a project or an image, an empty network and a log, in which calls run."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @classmethod
    def create(
        cls, *, server: Server | Place | None = None, secrets: Mapping[str, str] | None = None, **policy: Unpack[Policy]
    ) -> Self:
        """It has no project unless one is named. `secrets` has values for `secret` that are not in `os.environ`."""
        return cls(block_on(steps.create(server, policy, secrets)))

    @classmethod
    def attach(cls, name: str, *, server: Server | None = None, secrets: Mapping[str, str] | None = None) -> Self:
        """One that has stopped starts again. One that another process runs stays that process's."""
        return cls(block_on(steps.attach(server, name, secrets)))

    @property
    def name(self) -> str:
        """As `chock log` and `chock diff` know it."""
        return self._handle.name

    @property
    def directory(self) -> str:
        """Where calls and relative paths start."""
        return self._handle.directory

    @property
    def notes(self) -> list[str]:
        """What Chock had to say as it started, and as it was closed."""
        return self._handle.notes

    def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        output_limit: int = OUTPUT_LIMIT,
        **options: Unpack[CallOptions],
    ) -> Result:
        """Runs a call to its end. Ctrl-C kills it."""
        return block_on(self._handle.run(command, input, output_limit, options))

    def start(
        self, command: Command, *, terminal: tuple[int, int] | None = None, **options: Unpack[CallOptions]
    ) -> Process:
        """`terminal` gives it one of so many rows and columns."""
        return Process(block_on(self._handle.start(command, terminal, options)))

    def read_file(self, path: Path, *, user: str | None = None) -> bytes:
        content = bytearray()
        block_on(self._handle.read_file(path, user, content.extend))
        return bytes(content)

    def download(self, path: Path, into: IO[bytes], *, user: str | None = None) -> None:
        """For a file of any size."""
        block_on(self._handle.read_file(path, user, into.write))

    def write_file(self, path: Path, content: bytes | str | IO[bytes], *, user: str | None = None) -> None:
        """Makes its directories. An open file is streamed."""
        block_on(self._handle.write_file(path, content, user))

    def grant(self, **grants: Unpack[Grants]) -> list[str]:
        """Adds to the policy, and returns warnings."""
        return block_on(self._handle.grant(grants))

    def diff(self, **choice: Unpack[Choice]) -> Changes:
        """The next `apply` refuses whatever the sandbox changes after this."""
        return block_on(self._handle.diff(choice))

    def apply(self, **choice: Unpack[Choice]) -> Changes:
        """Brings the changes into the project: all that were chosen, or none."""
        return block_on(self._handle.apply(choice))

    def undo(self) -> Changes:
        return block_on(self._handle.undo())

    def checkpoint(self, tag: str) -> list[str]:
        """Returns notes on what it leaves out."""
        return block_on(self._handle.tell("checkpoint", tag=tag))

    def restore(self, tag: str) -> list[str]:
        return block_on(self._handle.tell("restore", tag=tag))

    def fork(self, count: int = 1, *, checkpoint: str | None = None) -> list[Self]:
        """Running copies, of it as it is or of a checkpoint. They outlive it."""
        return [type(self)(handle) for handle in block_on(self._handle.fork(count, checkpoint))]

    def events(self, *, follow: bool = False) -> Iterator[Event]:
        """The log's records from the first: those that there are, or with `follow` all until the sandbox stops."""
        records = Records()
        with Stream(self._handle.transport).closing() as stream:
            block_on(self._handle.open_log(stream, follow))
            while not stream.has_ended:
                yield from records.add(block_on(stream.read()))

    def save_log(self, path: Path) -> None:
        """Copies the log to this machine. It is sealed once the sandbox has stopped."""
        block_on(self._handle.save_log(path))

    def verify(self) -> Verdict:
        return block_on(self._handle.verify())

    def stop(self) -> list[str]:
        """Keeps all its files, for `attach`."""
        return block_on(self._handle.end("stop"))

    def close(self) -> None:
        """Stops it. Its log and its changes to the project stay; the rest only if it was given a name."""
        block_on(self._handle.close())

    def remove(self, *, force: bool = False) -> None:
        """Stops it, and removes it with its log. Only `force` drops changes and checkpoints."""
        block_on(self._handle.end("remove", force=force))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
