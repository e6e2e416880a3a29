"""1,000 short tasks on three Ray nodes, and on one server with the same cores. `cargo xtask bench --cluster` runs it."""

import asyncio
import statistics
import tempfile
import time

from nodes import three_nodes

from chock_sandbox import AsyncSandbox, Server
from chock_sandbox.ray import Cluster

TASKS, AT_ONCE, ROUNDS = 1000, 6, 3


async def run_tasks(place: Server | Cluster) -> float:
    left = iter(range(TASKS))

    async def lane() -> None:
        for _ in left:
            async with await AsyncSandbox.create(server=place) as box:
                if (ran := await box.run("true")).status != 0:
                    raise RuntimeError(ran)

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    return time.perf_counter() - began


with (
    three_nodes(cpus=AT_ONCE // 3),
    tempfile.TemporaryDirectory() as state,
    Server() as server,
    Cluster(state=f"{state}/{{node}}") as cluster,
):
    rounds = [(asyncio.run(run_tasks(cluster)), asyncio.run(run_tasks(server))) for _ in range(ROUNDS)]
spread, alone = map(statistics.median, zip(*rounds, strict=True))
print(f"three nodes: {spread:.1f} s; one server: {alone:.1f} s; ratio {spread / alone:.2f}, with a target of 1.3")
