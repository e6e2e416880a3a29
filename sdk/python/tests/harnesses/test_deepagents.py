import subprocess
from pathlib import Path

import pytest
from deepagents.backends.protocol import ExecuteResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests import integration_tests

from chock_sandbox import Sandbox
from chock_sandbox.deepagents import ChockBackend

# The suite expects what deepagents' own base class does not do.
FAILING_ANYWHERE = [
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
]


class TestChock(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.create() as box:
            yield ChockBackend(box)

    @pytest.fixture(autouse=True)
    def expect(self, request):
        if request.node.name in FAILING_ANYWHERE:
            request.applymarker(pytest.mark.xfail(reason="a plain local backend fails it too", strict=True))


class Local(BaseSandbox):
    id = "local"
    download_files = None

    def execute(self, command, *, timeout=None):
        ran = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=False)
        return ExecuteResponse(ran.stdout + ran.stderr, ran.returncode)

    def upload_files(self, files):
        for path, content in files:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(content)
        return [FileUploadResponse(path) for path, _ in files]


@pytest.mark.parametrize("name", FAILING_ANYWHERE)
def test_a_plain_local_backend_fails_it_too(name, tmp_path):
    with pytest.raises(AssertionError):
        getattr(TestChock(), name)(Local(), str(tmp_path))
