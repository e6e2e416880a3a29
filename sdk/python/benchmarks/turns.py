"""The contestants of `bench/benches/client.rs`. Each line names a function and its arguments, and gets a number."""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable

from chock_sandbox import Sandbox, Server


def timed(turn: Callable[[], object]) -> float:
    began = time.perf_counter()
    turn()
    return time.perf_counter() - began


def succeed(box: Sandbox, command: str | list[str]) -> None:
    if (ran := box.run(command)).status != 0:
        raise RuntimeError(ran)


@functools.cache
def running() -> Sandbox:
    return Sandbox.create()


def call() -> float:
    box = running()
    return timed(lambda: succeed(box, "true"))


def spawn(words: list[str], variables: dict[str, str], directory: str | None) -> float:
    return timed(lambda: subprocess.run(words, env=variables, cwd=directory, capture_output=True, check=True))


def whole_life(image: str) -> float:
    def live() -> None:
        box = Sandbox.create(image=image)
        succeed(box, ["/bin/true"])
        box.remove()

    return timed(live)


def idle(count: int) -> float:
    with Server() as server:
        for _ in range(count):
            succeed(Sandbox.create(server=server), "true")
        # Only root can read the sandboxes' own processes, so the caller does the measuring.
        print(server.pid, flush=True)
        input()
    return 0


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(globals()[name](*arguments), flush=True)
