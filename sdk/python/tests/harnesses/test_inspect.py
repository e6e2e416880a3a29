import os

import pytest
from conftest import chock
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session
from inspect_ai.util._sandbox import self_check

from chock_sandbox.inspect import ChockSandboxEnvironment

IN_A_GUEST = [
    "test_read_and_write_file_binary",
    "test_read_file_not_allowed",
    "test_exec_input_text",
    "test_exec_timeout",
    "test_cwd_relative",
]
IS_IN_THE_LAB = "CHOCK_LAB" in os.environ


@pytest.fixture(scope="module")
def policy(debian, tmp_path_factory):
    """Some checks need a user that a file's mode stops, with a directory of its own."""
    top = tmp_path_factory.mktemp("inspect")
    (top / "work").mkdir()
    guest = "driver = 'microvm'\nmemory = '512m'\n" if IS_IN_THE_LAB else ""
    (top / "chock.toml").write_text(f"image = '{debian}'\nuser = 'nobody'\nproject = 'work'\n{guest}")
    return str(top / "chock.toml")


@pytest.mark.parametrize("check", IN_A_GUEST if IS_IN_THE_LAB else self_check.__all__)
async def test_self_check(check, policy):
    environment = (await ChockSandboxEnvironment.sample_init("test", policy, {}))["default"]
    async with environment.box:
        await getattr(self_check, check)(environment)


def test_an_evaluation_uses_bash_session_and_has_each_sample_s_log(debian, tmp_path, monkeypatch):
    def answer(messages, *_):
        steps = [
            ("bash_session", {"action": "type_submit", "input": "cd /opt; KEPT=$(cat /given)"}),
            ("bash_session", {"action": "type_submit", "input": "echo $KEPT in $PWD >/result"}),
            ("bash", {"command": "cat /result"}),
        ]
        done = [message for message in messages if message.role == "tool"]
        if len(done) < len(steps):
            output = ModelOutput.for_tool_call("mockllm/model", *steps[len(done)])
        else:
            output = ModelOutput.from_content("mockllm/model", done[-1].text)
        # Without it, Inspect downloads a tokenizer.
        output.usage = ModelUsage()
        return output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "chock.toml").write_text(f"image = '{debian}'\n")
    samples = [Sample("Go", target=f"{word} in /opt", files={"/given": word}) for word in ("alpha", "beta")]
    task = Task(samples, solver=[use_tools(bash(), bash_session()), generate()], scorer=includes(), sandbox="chock")
    [log] = eval(task, model=get_model("mockllm/model", custom_outputs=answer), display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    for sample in log.samples:
        [attached] = [event.data for event in sample.events if event.event == "info" and event.source == "chock"]
        assert chock("verify", attached["log"]).startswith(f"sealed: {attached['records']} records")
