"""1,000 short tasks on three Ray nodes, and on one server with the same cores. `cargo xtask bench --cluster` runs it."""

import asyncio
import tempfile
import time

from nodes import three_nodes

from chock_sandbox import AsyncSandbox, Server
from chock_sandbox.ray import Cluster

TASKS, AT_ONCE = 1000, 6


async def run_tasks(place: Server | Cluster, count: int) -> float:
    left = iter(range(count))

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
    # Each half goes first once, so that both meet the same state of the machine.
    places: list[Server | Cluster] = [cluster, server, server, cluster]
    times = [asyncio.run(run_tasks(place, TASKS // 2)) for place in places]
spread, alone = times[0] + times[3], times[1] + times[2]
print(f"three nodes: {spread:.1f} s; one server: {alone:.1f} s; ratio {spread / alone:.2f}, with a target of 1.3")
