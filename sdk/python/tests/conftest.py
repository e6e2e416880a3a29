"""The tests take `chock` from CHOCK_EXECUTABLE, and give it a state directory of their own."""

import os
import subprocess
import tempfile
import time

import pytest

os.environ["CHOCK_HOME"] = tempfile.mkdtemp(prefix="chock-test-")
CHOCK = os.environ["CHOCK_EXECUTABLE"]


def pytest_unconfigure():
    from chock_sandbox.server import shared

    shared().close()
    subprocess.run(["rm", "-rf", os.environ["CHOCK_HOME"]], check=True)


def chock(*words):
    return subprocess.run([CHOCK, *words], capture_output=True, text=True, check=True).stdout


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def project(tmp_path):
    path = tmp_path / "project"
    path.mkdir()
    (path / "file").write_text("one\n")
    return path


@pytest.fixture(scope="session")
def debian():
    if "CHOCK_TEST_DEBIAN" not in os.environ:
        pytest.skip("needs the image that `cargo xtask test harnesses` makes")
    return f"oci:{os.environ['CHOCK_TEST_DEBIAN']}/image:12"
