import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import chock

from chock_sandbox.harbor import rules_for

TEST = 'if [ "$(cat /app/answer)" = "42 refused" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt'
SOLUTION = """(exec 3<>/dev/tcp/other.test/80 && echo GET / >&3 && grep -q 200 <&3) || network=refused
(exec 3<>/dev/tcp/allowed.test/80) || true
echo 42 $network >answer"""


def run_task(top, settings, files=()):
    task = {
        "task.toml": f"version = '1.0'\n[environment]\nworkdir = '/app'\n{settings}",
        "instruction.md": "Write the answer.",
        "solution/solve.sh": f"#!/bin/bash\n{SOLUTION}",
        "tests/test.sh": f"#!/bin/bash\n{TEST}",
        "environment/notes": "",
    }
    for name, content in (task | dict(files)).items():
        (top / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (top / "task" / name).write_text(content)
    (top / "chock.toml").write_text("resolve = ['allowed.test=127.0.0.1', 'other.test=127.0.0.1']\n")
    command = [Path(sys.executable).with_name("harbor"), "run", "--path", "task", "--agent", "oracle", "--yes"]
    command += ["--env", "chock_sandbox.harbor:ChockEnvironment"]
    command += ["--ek", "policy=chock.toml"] if "allowlist" in settings else []
    ran = subprocess.run(command, cwd=top, capture_output=True, text=True, check=False)
    return ran.stdout + ran.stderr + "".join(path.read_text() for path in top.glob("jobs/*/*/exception.txt"))


def test_the_oracle_solves_a_task_behind_its_allow_list(debian, tmp_path):
    said = run_task(
        tmp_path, f"docker_image = '{debian}'\nnetwork_mode = 'allowlist'\nallowed_hosts = ['allowed.test']"
    )
    [trial] = [path.parent for path in tmp_path.glob("jobs/*/*/result.json")]
    assert (json.loads((trial / "result.json").read_text())["verifier_result"] or said) == {"rewards": {"reward": 1}}
    log = str(trial / "chock-audit.jsonl")
    assert chock("verify", log).startswith("sealed")
    denied = chock("log", log, "--denied", "--json")
    assert '"other.test"' in denied and '"allowed.test"' not in denied
    assert '"allowed.test"' in chock("log", log, "--kind", "connect", "--json")


@pytest.mark.parametrize(
    ("settings", "files", "words"),
    [
        ("docker_image = 'a'", {"environment/docker-compose.yaml": "services: {}"}, "one container"),
        ("", {"environment/Dockerfile": "FROM a"}, "builds no image"),
        ("docker_image = 'a'", {}, "only named hosts"),
    ],
)
def test_what_is_not_supported_is_refused(settings, files, words, tmp_path):
    assert words in " ".join(run_task(tmp_path, settings, files).split())


def test_each_kind_of_entry_is_a_rule():
    hosts = ["a.test", "*.a.test", "192.0.2.1", "192.0.2.0/24", "2001:db8::1", "2001:db8::/32"]
    rules = [rule for host in hosts for rule in rules_for(host)]
    assert "[2001:db8::/32]:443" in chock("policy", "show", "--no-project", *(f"--allow={rule}" for rule in rules))
