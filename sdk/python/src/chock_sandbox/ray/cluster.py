"""Reserving room for a sandbox, and the sandbox's handle on the driver."""

import json
import re
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from .. import steps, values
from ..errors import ChockError, ConflictError, LostError, PolicyError, StateError
from ..server import Json, executable
from ..steps import Handle, Place, Steps, result_of
from ..values import Changes, Choice, Policy, Verdict
from . import project
from .node import Node, response_of

# Each would name something of the node's, and be taken for the driver's.
LOCAL_KEYS = ("policy", "in_place", "audit", "publish")
NODE_LABEL = "ray.io/node-id"

Bundle = dict[str, float]


def _bytes_in(size: str) -> float:
    if not (match := re.fullmatch(r"([0-9.]+) ?([kmgt])(i?b)?", size.lower())):
        raise PolicyError(f"{size!r} is not a size; write one such as 512m")
    return float(int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2]))))


class Cluster(Place):
    """Pass it as `server` to `Sandbox.create`, after `ray.init`. A sandbox waits until a node has room for it."""

    def __init__(self, *, cpus: float = 1, logs: values.Path | None = None, state: str | None = None) -> None:
        """
        `cpus` is reserved for a sandbox whose policy has none. Each sealed log comes back as `logs/KEY/NAME.jsonl`,
        where KEY is its node's. `state` is the nodes' `CHOCK_HOME`, with `{node}` for a node's id.
        """
        self._cpus, self._state = cpus, state
        self.logs = None if logs is None else Path(logs).absolute()
        self._lock = threading.RLock()
        self._nodes: dict[str, Node] = {}
        self._archives: dict[str, Future[Json]] = {}
        self._rooms: set[PlacementGroup] = set()

    def reserve(self, bundle: Bundle, node_id: str | None = None) -> PlacementGroup:
        labels = {NODE_LABEL: node_id} if node_id else {}
        room: PlacementGroup = placement_group([bundle], bundle_label_selector=[labels])
        self._rooms.add(room)
        return room

    def free(self, room: PlacementGroup) -> None:
        self._rooms.discard(room)
        remove_placement_group(room)

    def _node(self, room: PlacementGroup) -> Node:
        node_id = placement_group_table(room)["bundles_to_node_id"][0]
        if not node_id:
            raise LostError("the node was lost before the sandbox started; create it again")
        with self._lock:
            if node_id not in self._nodes or self._nodes[node_id].is_lost:
                self._nodes[node_id] = Node(node_id, self._state)
            return self._nodes[node_id]

    def _archive(self, view: Policy) -> Steps[Any]:
        """The project as it was when this cluster first used it."""
        key, own = json.dumps(view, sort_keys=True), Future[Json]()
        own.set_running_or_notify_cancel()
        if (packed := self._archives.setdefault(key, own)) is own:
            try:
                own.set_result({"result": {"archive": (yield from project.pack(view))}})
            except BaseException as error:
                del self._archives[key]
                own.set_result({"error": {"message": f"cannot pack the project: {error!r}", "data": {"kind": "io"}}})
                raise
        return result_of((yield packed))["archive"]

    def create(self, policy: Policy, secrets: dict[str, str]) -> Steps[Handle]:
        if local := [key for key in LOCAL_KEYS if policy.get(key)]:
            raise PolicyError(f"a sandbox on a cluster cannot have {', '.join(local)}; create it on this machine")
        view = project.view_of(policy) if policy.get("project") else None
        archive = (yield from self._archive(view)) if view else None
        bundle = {"CPU": float(policy.get("cpus", self._cpus))}
        bundle |= {"memory": _bytes_in(policy["memory"])} if "memory" in policy else {}
        room = self.reserve(bundle)
        try:
            yield from _granted(room)
            node, keys = self._node(room), dict(policy)
            if view:
                with self._lock:
                    received = node.receive(Path(view["project"]).name, archive)
                keys |= result_of((yield received))
            return NodeHandle(self, node, (yield from steps.create_on(node, keys, secrets)), (room, bundle), view)
        except BaseException:
            self.free(room)
            raise

    def close(self) -> None:
        """Stops every sandbox, and removes the nodes' copies of the projects. Apply what you want first."""
        for closed in [node.close() for node in self._nodes.values()]:
            closed.result()
        for room in list(self._rooms):
            self.free(room)
        self._nodes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _granted(room: PlacementGroup) -> Steps[None]:
    response = yield response_of(room.ready(), "the room for a sandbox")
    if isinstance(response, dict):
        result_of(response)


class NodeHandle(Handle):
    def __init__(
        self, cluster: Cluster, node: Node, opened: Json, room: tuple[PlacementGroup, Bundle], view: Policy | None
    ) -> None:
        super().__init__(node, opened)
        self._cluster, self._node, self._view = cluster, node, view
        self._room, self._bundle = room
        self._reviewed: tuple[Choice, bytes] | None = None
        self._replay: Handle | None = None

    def _key(self) -> Steps[str]:
        key: str = result_of((yield self._node.hello))["key"]
        return key

    def fork(self, count: int, tag: str | None) -> Steps[list[Handle]]:
        whole: Bundle = next((node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node.id), {})
        if any((count + 1) * wanted > whole.get(resource, 0) for resource, wanted in self._bundle.items()) and whole:
            raise StateError(f"{count} forks and their parent never fit on its node; make fewer, or reserve less")
        rooms = [self._cluster.reserve(self._bundle, self._node.id) for _ in range(count)]
        try:
            for room in rooms:
                # Room on a node that is lost never comes, so the node is asked meanwhile.
                granted = response_of(room.ready(), "the room for a fork")
                while not (yield _within_a_second(granted))["result"]:
                    yield from steps.ask(self._node, "hello")
            made = yield from self.ask("fork", count=count, tag=tag)
        except BaseException:
            for room in rooms:
                self._cluster.free(room)
            raise
        placed = zip(made["forks"], rooms, strict=True)
        return [NodeHandle(self._cluster, self._node, fork, (room, self._bundle), self._view) for fork, room in placed]

    def diff(self, choice: Choice) -> Steps[Changes]:
        changes = yield from super().diff(choice)
        self._reviewed = (choice, changes.patch)
        return changes

    def apply(self, choice: Choice) -> Steps[Changes]:
        if self._view is None or choice.get("held") or choice.get("skip_conflicts"):
            raise PolicyError("on a cluster, `apply` needs a project, and takes only `paths` and `ignored`")
        if self._reviewed and (yield from super().diff(self._reviewed[0])).patch != self._reviewed[1]:
            raise ConflictError(f"sandbox {self.name} has changed since its last diff; look at it again")
        self._replay, applied = yield from project.replay(self._view, (yield from super().diff(choice)), choice)
        return applied

    def undo(self) -> Steps[Changes]:
        if self._replay is None:
            raise StateError(f"nothing of sandbox {self.name} has been applied")
        return self._replay.undo()

    def verify(self) -> Steps[Verdict]:
        """On this machine, with the node's key."""
        with tempfile.NamedTemporaryFile() as copy:
            yield from self.save_log(copy.name)
            command = [executable(), "verify", "--json", "--key", (yield from self._key()), copy.name]
            checked = subprocess.run(command, capture_output=True, check=False)
        if not checked.stdout:
            raise ChockError(checked.stderr.decode(errors="replace"))
        verdict = json.loads(checked.stdout)
        return Verdict(verdict["status"], verdict["records"], verdict["reason"])

    def end(self, method: str, **params: object) -> Steps[list[str]]:
        try:
            notes = yield from self.tell("stop" if method == "remove" else method)
            if self._cluster.logs:
                directory = self._cluster.logs / (yield from self._key())
                directory.mkdir(parents=True, exist_ok=True)
                yield from self.save_log(directory / f"{self.name}.jsonl")
            return (yield from self.tell(method, **params)) if method == "remove" else notes
        finally:
            self._cluster.free(self._room)


def _within_a_second(awaited: Future[Json]) -> Future[Json]:
    """Its result says whether `awaited` came in time."""
    outcome, once = Future[Json](), threading.Lock()
    outcome.set_running_or_notify_cancel()

    def settle(_: object = None) -> None:
        if once.acquire(blocking=False):
            timer.cancel()
            outcome.set_result({"result": awaited.done()})

    timer = threading.Timer(1, settle)
    timer.start()
    awaited.add_done_callback(settle)
    return outcome
