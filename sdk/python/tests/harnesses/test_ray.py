import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import chock, eventually
from nodes import three_nodes

from chock_sandbox import AsyncSandbox, ConflictError, LostError, PolicyError, Sandbox, StateError
from chock_sandbox.ray import Cluster


@pytest.fixture(scope="module")
def nodes():
    with three_nodes(cpus=2) as nodes:
        yield nodes


@pytest.fixture
def cluster(nodes, tmp_path):
    with Cluster(logs=tmp_path / "logs", state=f"{tmp_path}/state/{{node}}") as cluster:
        yield cluster


def node_of(box, top):
    [path] = top.glob(f"state/*/sandboxes/{box.name}")
    return path.parents[1].name


async def test_work_queues_and_logs_come_back(cluster, project, tmp_path):
    running, most = set(), 0

    async def task(number):
        nonlocal most
        async with await AsyncSandbox.create(server=cluster, project=project) as box:
            running.add(number)
            most = max(most, len(running))
            while most < 6:
                await asyncio.sleep(0.1)
            ran = await box.run(f"cat file; echo {number}")
            running.remove(number)
        assert ran.stdout == f"one\n{number}\n".encode() and (await box.verify()).status == "sealed"
        return box.directory

    directories = await asyncio.gather(*map(task, range(20)))
    assert most == 6 and len(set(directories)) == 3
    logs = list(tmp_path.glob("logs/*/*.jsonl"))
    keys = {log.parent.name for log in logs}
    assert len(logs) == 20 and len(keys) == 3
    for log in logs:
        assert chock("verify", "--key", log.parent.name, str(log)).startswith("sealed")
    wrong = (keys - {logs[0].parent.name}).pop()
    with pytest.raises(subprocess.CalledProcessError):
        chock("verify", "--key", wrong, logs[0])


def test_a_fork_stays_on_its_node_and_its_changes_come_back(cluster, project, tmp_path):
    (project / ".env").write_text("TOKEN=canary")
    with Sandbox.create(server=cluster, project=project, memory="1g") as box, box.fork()[0] as fork:
        assert node_of(box, tmp_path) == node_of(fork, tmp_path)
        assert not (Path(box.directory) / ".env").exists()
        with pytest.raises(StateError, match="never fit"):
            box.fork(2)
        box.run("echo other >file")
        fork.run(r"echo two >file; printf '\0\377' >binary; echo x >.envrc; ln -s file link")
    assert fork.apply().held == [".envrc"] and not (project / ".envrc").exists()
    assert [(project / name).read_bytes() for name in ("link", "binary")] == [b"two\n", b"\0\xff"]
    with pytest.raises(ConflictError):
        box.apply()
    fork.undo()
    assert (project / "file").read_text() == "one\n"
    with pytest.raises(PolicyError, match="in_place"):
        Sandbox.create(server=cluster, project=project, in_place=True)


def test_a_secret_is_in_no_file_of_ray_s_or_chock_s(cluster, tmp_path):
    secret = {"secret": ["KEY@api.test"], "secrets": {"KEY": "canary-" + os.urandom(8).hex()}}
    with Sandbox.create(server=cluster, **secret) as box:
        assert box.run("test -n $KEY").status == 0
    with pytest.raises(PolicyError):
        Sandbox.create(server=cluster, read=["/missing"], **secret)
    search = ["grep", "-rlsD", "skip", secret["secrets"]["KEY"], os.environ["RAY_TMPDIR"], tmp_path]
    assert subprocess.run(search, capture_output=True, check=False).stdout == b""


def test_a_lost_driver_leaves_nothing_running(nodes, tmp_path):
    program = f"""if True:
        import ray
        from chock_sandbox import Sandbox
        from chock_sandbox.ray import Cluster
        ray.init(address={nodes.address!r}, _node_ip_address="127.0.0.1", log_to_driver=False)
        box = Sandbox.create(server=Cluster(state={str(tmp_path)!r}))
        print(box.name, flush=True)
        box.run("sleep 600")"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as driver:
        log = tmp_path / "sandboxes" / driver.stdout.readline().strip() / "audit.jsonl"
        driver.kill()
    eventually(lambda: '"kind":"stop"' in log.read_text())


async def test_a_lost_node_fails_its_own_sandboxes_alone(nodes, cluster, tmp_path):
    boxes = await asyncio.gather(*(AsyncSandbox.create(server=cluster) for _ in range(6)))
    calls = [await box.start("read word; echo $word") for box in boxes]
    doomed = nodes.workers[0].node_id
    nodes.remove_node(nodes.workers[0], allow_graceful=False)
    for box, call in zip(boxes, calls, strict=True):
        if node_of(box, tmp_path) == doomed:
            with pytest.raises(LostError):
                await call.wait()
        else:
            await call.write("alive\n")
            assert (await call.wait()).stdout == b"alive\n"
            await box.close()
    async with await AsyncSandbox.create(server=cluster) as box:
        assert (await box.run("true")).status == 0
