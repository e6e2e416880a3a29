"""`chock serve`, with no client between."""

import json
import subprocess
from pathlib import Path

import jsonschema
from conftest import CHOCK, chock

from chock_sandbox import Sandbox, Server

SCHEMA = json.loads((Path(__file__).parents[2] / "protocol.schema.json").read_text())


def test_the_published_schema_is_the_server_s():
    assert json.loads(chock("serve", "--schema")) == SCHEMA, "write it again with `chock serve --schema`"


def test_every_method_fits_the_schema(project):
    used, validator = set(), jsonschema.Draft202012Validator(SCHEMA)

    class Checked(Server):
        def submit(self, method, params):
            used.add(method)
            validator.validate({"request": {"method": method, "params": json.loads(json.dumps(params, default=str))}})
            response = super().submit(method, params)
            validator.validate(response.result())
            return response

    with Checked() as server:
        box = Sandbox.create(server=server, project=project)
        box.write_file("file", box.read_file("file") * 2)
        process = box.start("sleep 600", terminal=(1, 1))
        process.resize(2, 2), process.signal(0), process.kill(), process.wait()
        box.grant(env={"A": "b"}), box.checkpoint("a"), box.restore("a"), box.fork()[0].close()
        box.diff(), box.apply(), box.undo(), box.stop(), box.verify(), list(box.events())
        Sandbox.attach(box.name, server=server).remove(force=True)
        server.submit("close", {"stream": 0})
    assert used == {method["properties"]["method"]["const"] for method in SCHEMA["$defs"]["Request"]["oneOf"]}


def test_a_bad_request_gets_an_error_and_the_next_is_served():
    def request(**fields):
        return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "hello"} | fields).encode()

    lines = [
        (b"{", -32700),
        (b"\xff", -32700),
        (b"[" + request() + b"]", -32600),
        (request(jsonrpc="1.0"), -32600),
        (b" " * (17 << 20) + b"1", -32600),
        (request(method="none"), -32601),
        (request(method="read", params={"stream": -1}), -32602),
        (request(method="read", params={"stream": 1}), 1),
        (request(method="run", params={"sandbox": "../x", "stream": 1, "command": "true"}), 1),
        (b"\xef\xbb\xbf" + request() + b"\r\n", None),
    ]
    with subprocess.Popen([CHOCK, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        for line, code in lines:
            server.stdin.write(line + b"\n")
            server.stdin.flush()
            assert json.loads(server.stdout.readline()).get("error", {}).get("code") == code, line[:80]
    assert server.returncode == 0
