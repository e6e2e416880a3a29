"""The connection to one `chock serve`."""

import atexit
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import metadata
from typing import Any, Protocol, Self

from .errors import ChockError, LostError

PROTOCOL = 1
MAX_REQUEST_BYTES = 16 << 20

Json = dict[str, Any]


class Transport(Protocol):
    """Whatever carries requests to a server."""

    def submit(self, method: str, params: Json) -> Future[Json]:
        """Gives the whole response, with its `result` or `error`. Requests arrive in order."""
        ...


def executable() -> str:
    """`CHOCK_EXECUTABLE`, else the `chock` that came with this package, else the one on `PATH`."""
    if chosen := os.environ.get("CHOCK_EXECUTABLE"):
        return chosen
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("chock-sandbox") or []:
            if file.name == "chock":
                return str(file.locate())
    if found := shutil.which("chock"):
        return found
    raise ChockError('there is no `chock` here; install it, or use Server(["ssh", HOST, "chock", "serve"])')


def lost(message: str) -> Json:
    return {"error": {"message": message, "data": {"kind": "lost"}}}


class Server:
    """A `chock serve` process. Its sandboxes stop when it is closed, or when this process ends in any way."""

    def __init__(self, command: Sequence[str] | None = None) -> None:
        """`command` starts it elsewhere, as `["ssh", HOST, "chock", "serve"]` does. Paths are then that machine's."""
        self.is_local = command is None
        words = [executable(), "serve"] if command is None else list(command)
        # Ctrl-C is for this program to act on. A command such as ssh may need the terminal.
        self._process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1 << 16, start_new_session=self.is_local
        )
        self._ids = itertools.count()
        self._waiting: dict[int, Future[Json]] = {}
        self._writing = threading.Lock()
        self._end: Json | None = None
        threading.Thread(target=self._listen, name="chock", daemon=True).start()
        hello = self.submit("hello", {}).result()
        if hello.get("result", {}).get("protocol") != PROTOCOL:
            self.close()
            cause = hello["error"]["message"] if "error" in hello else "it is of another version; upgrade the older"
            raise LostError(f"cannot use `{' '.join(words)}` as a server: {cause}")
        self.key: str = hello["result"]["key"]
        """The public key of that machine's seals, for `chock verify --key`."""

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._end is None

    def submit(self, method: str, params: Json) -> Future[Json]:
        assert self._process.stdin
        number, response = next(self._ids), Future[Json]()
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        # The server could not say which request a line was that it cannot read.
        line = json.dumps(request, default=os.fspath, ensure_ascii=False, allow_nan=False).encode() + b"\n"
        if len(line) > MAX_REQUEST_BYTES:
            raise ChockError("the request is over 16 MiB; pass the data as input, or in a file")
        # A request that was sent cannot be taken back, so its future cannot be cancelled.
        response.set_running_or_notify_cancel()
        self._waiting[number] = response
        try:
            with self._writing:
                self._process.stdin.write(line)
                self._process.stdin.flush()
        except (OSError, ValueError):
            self._settle(number, self._end or lost("the server has ended"))
        if self._end:
            self._settle(number, self._end)
        return response

    def _settle(self, number: int, response: Json) -> None:
        if waiting := self._waiting.pop(number, None):
            waiting.set_result(response)

    def _listen(self) -> None:
        assert self._process.stdout
        cause = "the server has ended"
        with self._process.stdout as lines:
            for line in lines:
                try:
                    response = json.loads(line)
                    self._settle(response["id"], response)
                except (ValueError, KeyError, TypeError):
                    cause = f"the server printed {line[:80]!r}, which is no response; a login script must print nothing"
                    break
        self._end = lost(cause)
        for number in list(self._waiting):
            self._settle(number, self._end)

    def close(self) -> None:
        """Stops its sandboxes, and waits for that. Their changes and logs stay."""
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_shared: dict[int, Server] = {}
_starting = threading.Lock()


def shared() -> Server:
    """This process's own server. A forked child gets another, and so does a caller after one has ended."""
    with _starting:
        server = _shared.get(os.getpid())
        if server is None or not server.is_running:
            server = _shared[os.getpid()] = Server()
        return server


@atexit.register
def _close_shared() -> None:
    if server := _shared.pop(os.getpid(), None):
        server.close()
