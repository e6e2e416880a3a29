"""The actor on each node, and the driver's way to it."""

import asyncio
import io
import itertools
import json
import os
import tarfile
import tempfile
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import ChockError
from ..server import Json, Server, executable, lost

MAX_REQUESTS = 16_384


class Agent:
    """When its driver dies, Ray ends it. That closes the server's input, which stops every sandbox."""

    def __init__(self, state: str | None) -> None:
        if state:
            os.environ["CHOCK_HOME"] = state
        # Ray kills a worker's children outright. One step further down, the server has time to seal its logs.
        self._server = Server(["setsid", "--fork", "--wait", executable(), "serve"])
        self._projects = tempfile.TemporaryDirectory(prefix="chock-projects-")
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._turns[0].set()

    async def request(self, number: int, method: str, params: Json) -> Json:
        """Ray may reorder the calls of such an actor, so they are numbered."""
        await self._turns[number].wait()
        del self._turns[number]
        self._turns[number + 1].set()
        try:
            return await asyncio.wrap_future(self._server.submit(method, params))
        except (ChockError, ValueError) as error:
            # Ray would write an exception to its logs.
            return {"error": {"message": str(error), "data": {"kind": "request"}}}

    async def unpack(self, name: str, archive: bytes) -> Json:
        project = os.path.join(tempfile.mkdtemp(dir=self._projects.name), name)
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            await asyncio.to_thread(packed.extractall, project, filter=_as_own)
        return {"result": {"project": project}}

    async def close(self) -> Json:
        await asyncio.to_thread(self._server.close)
        self._projects.cleanup()
        return {"result": {}}


def _as_own(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo:
    """A project's links may lead anywhere, so the `data` filter is too strict. Nothing is written through one."""
    return tarfile.tar_filter(member, path).replace(uid=os.getuid(), gid=os.getgid(), uname="", gname="")


def response_of(reference: Any, what: str) -> Future[Json]:
    """As a server's, it never holds an exception and cannot be cancelled."""
    response = Future[Json]()
    response.set_running_or_notify_cancel()

    def settle(done: Future[Json]) -> None:
        error = done.exception()
        response.set_result(lost(f"{what} is lost: {error}") if error else done.result())

    reference.future().add_done_callback(settle)
    return response


class Node:
    """A transport to one node's server."""

    def __init__(self, node_id: str, state: str | None) -> None:
        self.id = node_id
        self.is_lost = False
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor: Any = ray.remote(Agent).options(num_cpus=0, max_concurrency=MAX_REQUESTS, scheduling_strategy=here)
        self._agent = actor.remote(state and state.replace("{node}", node_id))
        self._numbers = itertools.count()
        self._projects: dict[object, Future[Json]] = {}
        self.hello = self.submit("hello", {})

    def _hear(self, reference: Any) -> Future[Json]:
        response = response_of(reference, f"node {self.id}")
        response.add_done_callback(self._notice_loss)
        return response

    def _notice_loss(self, response: Future[Json]) -> None:
        self.is_lost |= response.result().get("error", {}).get("data") == {"kind": "lost"}

    def submit(self, method: str, params: Json) -> Future[Json]:
        # What Ray cannot send must fail before it takes a number.
        plain = json.loads(json.dumps(params, default=os.fspath)) if "data" not in params else params
        return self._hear(self._agent.request.remote(next(self._numbers), method, plain))

    def receive(self, name: str, archive: Any) -> Future[Json]:
        """Gives the project's path there. The archive travels only the first time."""
        if archive not in self._projects:
            self._projects[archive] = self._hear(self._agent.unpack.remote(name, archive))
        return self._projects[archive]

    def close(self) -> Future[Json]:
        return self._hear(self._agent.close.remote())
