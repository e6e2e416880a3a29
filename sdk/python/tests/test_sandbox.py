import asyncio
import hashlib
import http.server
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import CHOCK, chock, eventually

from chock_sandbox import (
    AsyncSandbox,
    ConflictError,
    DeniedError,
    LostError,
    Policy,
    PolicyError,
    Sandbox,
    Server,
    StateError,
)


@pytest.fixture
def box():
    with Sandbox.create() as box:
        yield box


def state_of(name):
    return {it["name"]: it["state"] for it in json.loads(chock("ls", "--all", "--json"))["sandboxes"]}[name]


def peak_mebibytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def test_a_call_has_its_options_and_its_result(box):
    ran = box.run("echo $A $PWD; cat; echo err >&2; exit 3", input="in", env={"A": "é"}, cwd="/tmp")
    assert (ran.status, ran.stdout, ran.stderr, ran.timed_out) == (3, "é /tmp\nin".encode(), b"err\n", False)
    assert box.run(["printf", "%s", "$A; *"]).stdout == b"$A; *"
    assert box.run("sleep 60", timeout=0.1).timed_out
    assert not box.run("exit 124", timeout=60).timed_out
    assert box.run(["no-such-program"]).status == 127
    assert box.run("seq 100000", output_limit=7).stdout == b"100000\n"
    assert box.run("cat", input=b"x" * 5_000_000).stdout == b"x" * 5_000_000
    assert box.run("true", input=b"x" * 5_000_000).status == 0


def test_there_is_no_project_unless_one_is_named(project, monkeypatch):
    monkeypatch.chdir(project)
    with Sandbox.create() as none, Sandbox.create(project=".") as named:
        assert none.run(["cat", str(project / "file")]).status == 1
        assert (named.directory, named.read_file("file")) == (str(project), b"one\n")


def test_jobs_outlive_their_call(box):
    box.run("sleep 600 >/dev/null 2>&1 & echo $! >/tmp/pid")
    assert box.run("kill $(cat /tmp/pid)").status == 0


def test_a_process_is_steered(box):
    process = box.start("trap 'echo caught; exit 7' TERM; read line; echo got $line; while :; do sleep 0.05; done")
    process.write("word\n")
    assert next(iter(process)).stdout == b"got word\n"
    process.signal(signal.SIGTERM)
    ended = process.wait()
    assert (ended.status, ended.stdout) == (7, b"caught\n")
    process = box.start("echo ready; sleep 600")
    next(iter(process))
    process.kill()
    assert process.wait().signal == signal.SIGKILL


def test_a_terminal_is_resized(box):
    process = box.start("stty size; read _; stty size", terminal=(24, 80))
    assert next(iter(process)).stdout.startswith(b"24 80")
    process.resize(50, 132)
    eventually(lambda: box.run("stty -F /dev/pts/0 size").stdout == b"50 132\n")
    process.write("\n")
    assert b"50 132" in process.wait().stdout


def test_files_fail_as_local_ones_do(box, tmp_path):
    (tmp_path / "secret").write_text("canary")
    box.write_file("a/b c/é", b"\xff\0")
    assert box.read_file("a/b c/é") == b"\xff\0"
    box.run(["ln", "-s", str(tmp_path / "secret"), "link"])
    for path, error in [("link", FileNotFoundError), ("a", IsADirectoryError), ("a/b c/é/x", NotADirectoryError)]:
        with pytest.raises(error, match=path):
            box.read_file(path)
    with pytest.raises(OSError, match="Read-only"):
        box.write_file("/usr/new", b"x" * 3_000_000)


def test_a_gibibyte_streams_and_a_slow_reader_holds_a_call_back(project):
    class Endless(io.RawIOBase):
        def __init__(self):
            self.left, self.sum = 1 << 30, hashlib.md5()

        def read(self, count):
            piece = self.left.to_bytes(8) * (min(count, self.left) // 8)
            self.left -= len(piece)
            self.sum.update(piece)
            return piece

        def write(self, piece):
            self.sum.update(piece)

    with Server() as server:
        box, source, target = Sandbox.create(server=server, project=project), Endless(), Endless()
        unread = box.start("head -c 1G /dev/zero; touch /tmp/finished")
        box.write_file("large", source)
        box.download("large", target)
        assert target.sum.digest() == source.sum.digest()
        assert box.run("test -e /tmp/finished").status == 1
        assert peak_mebibytes(server.pid) < 100
        unread.kill()
        box.remove(force=True)


def test_changes_are_reviewed_applied_and_undone(project):
    with Sandbox.create(project=project) as box:
        box.run("echo two >file; echo x >.envrc")
        changes = box.diff()
        assert (changes.changed, changes.held) == (["file"], [".envrc"]) and b"+two" in changes.patch
        box.write_file("file", "three\n")
        with pytest.raises(ConflictError):
            box.apply()
        box.diff()
    assert box.apply().changed == ["file"]
    assert (project / "file").read_text() == "three\n" and not (project / ".envrc").exists()
    box.undo()
    assert (project / "file").read_text() == "one\n"


def test_forks_and_checkpoints(project):
    with Sandbox.create(project=project) as box:
        box.write_file("file", "ready")
        box.checkpoint("ready")
        box.write_file("file", "later")
        forks = box.fork(3, checkpoint="ready") + box.fork()
        box.restore("ready")
        assert box.read_file("file") == b"ready"
        box.remove(force=True)
    assert [fork.read_file("file") for fork in forks] == [b"ready"] * 3 + [b"later"]
    for fork in forks:
        fork.close()
        assert fork.verify().status == "sealed"
    forks[3].apply()
    assert (project / "file").read_text() == "later"


def test_only_the_log_stays_of_a_sandbox_without_a_name_or_changes():
    home = Path(os.environ["CHOCK_HOME"])
    with Sandbox.create() as box, Sandbox.create(name="named") as named:
        box.write_file("passing-file", "x")
        named.write_file("lasting-file", "x")
        box.fork()[0].close()
    assert not list(home.rglob("passing-file")) and box.name not in chock("ls")
    assert any(record.get("path", "").endswith("passing-file") for record in box.events())
    with Sandbox.attach("named") as named:
        assert named.read_file("lasting-file") == b"x"


def test_a_grant_opens_a_path_and_a_host(box, project):
    site = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    ask = f"curl -so /dev/null http://site.test:{site.server_port}/"
    assert "site.test" in box.run(ask).notes[0]
    box.grant(read=[project], allow=[f"site.test:{site.server_port}"], resolve=["site.test=127.0.0.1"], env={"A": "b"})
    assert box.run(f"{ask} && cat {project}/file && echo $A").stdout == b"one\nb\n"
    with pytest.raises(PolicyError, match="takes only"):
        box.grant(debug=True)


def test_a_secret_comes_from_this_process_and_is_not_stored(monkeypatch):
    Sandbox.create().close()
    monkeypatch.setenv("LATE_KEY", "canary-5d1f")
    with Sandbox.create(secret=["LATE_KEY@api.test"]) as box, box.fork()[0] as fork:
        assert box.run("echo $LATE_KEY").stdout == fork.run("echo $LATE_KEY").stdout != b"canary-5d1f\n"
    assert subprocess.run(["grep", "-rq", "canary-5d1f", os.environ["CHOCK_HOME"]], check=False).returncode == 1


def test_events_follow_until_the_stop(box):
    with ThreadPoolExecutor() as pool:
        kinds = pool.submit(lambda: [record["kind"] for record in box.events(follow=True)])
        box.run("true")
        box.stop()
        assert {"start", "call", "exit", "stop", "seal"} <= set(kinds.result())


def test_errors_are_typed():
    with pytest.raises(PolicyError, match="memory"):
        Sandbox.create(memroy="1g")
    with pytest.raises(StateError):
        Sandbox.attach("missing")
    with Sandbox.create(approve="command:false") as box, pytest.raises(DeniedError):
        box.run("true")
    with pytest.raises(StateError):
        box.run("true")
    with pytest.raises(LostError, match="login script"):
        Server(["sh", "-c", f"echo Welcome; exec {CHOCK} serve"])


def test_the_command_line_and_the_server_reach_each_other_s_sandboxes(box):
    with Sandbox.create() as other:
        assert chock("exec", other.name, "--", "echo", "hello") == "hello\n"
        chock("stop", other.name)
        assert state_of(other.name) == "stopped" and box.run("true").status == 0
    chock("start", "outside", "--no-project")
    with Sandbox.attach("outside") as outside:
        assert outside.run("echo hello").stdout == b"hello\n"
    assert state_of("outside") == "running"
    outside.remove()


def test_a_killed_client_s_sandboxes_stop_and_keep_their_work(project):
    program = f"""if True:
        from chock_sandbox import Sandbox
        box = Sandbox.create(project={str(project)!r})
        box.write_file("file", "work")
        print(box.name, flush=True)
        box.run("sleep 600")"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as client:
        name = client.stdout.readline().strip()
        client.kill()
    eventually(lambda: state_of(name) == "stopped")
    assert "+work" in chock("diff", name) and chock("verify", name).startswith("sealed")


def test_a_lost_server_is_an_error_and_another_command_can_start_one():
    with Server(["env", CHOCK, "serve"]) as server:
        process = Sandbox.create(server=server).start("sleep 600")
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(LostError):
            process.wait()


def test_a_server_outlives_an_upgrade(tmp_path):
    install = ["install", CHOCK, tmp_path / "chock"]
    subprocess.run(install, check=True)
    with Server([str(tmp_path / "chock"), "serve"]) as server:
        subprocess.run(install, check=True)
        assert b"root" in Sandbox.create(server=server).read_file("/etc/passwd")


async def test_many_at_once_and_cancelling():
    boxes = await asyncio.gather(*(AsyncSandbox.create() for _ in range(20)))
    results = await asyncio.gather(*(box.run(f"echo {number}") for number, box in enumerate(boxes)))
    assert [int(result.stdout) for result in results] == list(range(20))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(boxes[0].run("sleep 600"), 0.3)
    eventually(lambda: "sleep" not in chock("ps", boxes[0].name))
    assert [output.stdout async for output in await boxes[1].start("echo a")] == [b"a\n"]
    await asyncio.gather(*(box.close() for box in boxes))


def test_every_key_is_typed_and_both_forms_are_alike():
    keys = {key.replace("-", "_") for key in json.loads(chock("policy", "schema"))["properties"]}
    assert set(Policy.__annotations__) - {"policy"} == keys - {"version"}
    assert [name for name in vars(Sandbox) if name[0] != "_"] == [name for name in vars(AsyncSandbox) if name[0] != "_"]
