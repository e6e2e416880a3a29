"""Keeps Ray from asking clouds' metadata addresses about the machine. Run it once in the tests' own environment."""

import socket
from importlib.util import find_spec
from pathlib import Path

STUBS = {
    "_common/usage/usage_lib.py": "def get_cloud_from_metadata_requests():\n    return 'unknown'\n",
    "_private/accelerators/tpu.py": "def _get_tpu_metadata(key):\n    return None\n",
}
RAY = Path(find_spec("ray").origin).parent


def check():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with `cargo xtask test harnesses`"
    assert all((RAY / name).read_text().endswith(stub) for name, stub in STUBS.items()), "run offline.py first"


if __name__ == "__main__":
    for name, stub in STUBS.items():
        source = (RAY / name).read_text()
        assert stub.split("(")[0] in source, f"this Ray has moved the look-up in {name}"
        # The file may be a hard link into an installer's cache.
        (RAY / name).unlink()
        (RAY / name).write_text(f"{source}\n\n{stub}")
