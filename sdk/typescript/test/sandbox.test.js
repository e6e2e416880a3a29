// These take `chock` from CHOCK_EXECUTABLE, and the client from `npm run build`.

import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { tmpdir } from "node:os";
import process from "node:process";
import { Readable } from "node:stream";
import { after, test } from "node:test";

import { ConflictError, LostError, PolicyError, Sandbox, Server, StateError } from "chock-sandbox";

const top = fs.mkdtempSync(`${tmpdir()}/chock-test-`);
process.env.CHOCK_HOME = `${top}/state`;
const chock = (...words) => execFileSync(process.env.CHOCK_EXECUTABLE, words, { encoding: "utf8" });

after(async () => {
  await (await Server.shared()).close();
  execFileSync("rm", ["-rf", top]);
});

test("a call has its options and its result", async () => {
  const box = await Sandbox.create({ env: { B: "b" }, toolchains: false, noProject: true });
  const ran = await box.run("echo $A $B $PWD; cat; echo err >&2; exit 3", { input: "in", env: { A: "é" }, cwd: "/tmp" });
  assert.deepEqual([ran.status, `${ran.stdout}`, `${ran.stderr}`, ran.timedOut], [3, "é b /tmp\nin", "err\n", false]);
  assert.ok((await box.run(["sleep", "60"], { timeoutMs: 100 })).timedOut);
  assert.equal(`${(await box.run("seq 1000000", { outputLimit: 8 })).stdout}`, "1000000\n");
  assert.equal((await box.run("cat", { input: Buffer.alloc(5e6) })).stdout.length, 5e6);
  await assert.rejects(box.run("sleep 600", { signal: globalThis.AbortSignal.timeout(200) }), { name: "TimeoutError" });
  assert.doesNotMatch(chock("ps", box.name), /sleep/);
});

test("a process with a terminal is steered", async () => {
  const call = await (await Sandbox.create()).start("stty size; read word; echo got $word; sleep 600", { terminal: [24, 80] });
  await call.write("this\n");
  let seen = "";
  for await (const { stdout } of call) if ((seen += stdout).includes("got this")) break;
  assert.match(seen, /24 80/);
  await call.resize(50, 100);
  await call.signal(15);
  assert.equal((await call.wait()).status, 143);
});

test("files stream, and fail as local ones do", async () => {
  const box = await Sandbox.create();
  await box.writeFile("a/b", Readable.from([Buffer.alloc(3e6, 255), "é"]));
  assert.deepEqual(await box.readFile("a/b"), Buffer.concat([Buffer.alloc(3e6, 255), Buffer.from("é")]));
  await assert.rejects(box.readFile("none"), { code: "ENOENT" });
  await assert.rejects(box.writeFile("a", "x"), { code: "EISDIR" });
});

test("the best fork is applied, and its log verifies", async () => {
  const project = fs.mkdtempSync(`${top}/project-`);
  const box = await Sandbox.create({ project });
  await box.writeFile("file", "ready ");
  await box.checkpoint("ready");
  const forks = await box.fork(2, { checkpoint: "ready" });
  await Promise.all(forks.map((fork, number) => fork.run(`echo ${number} >>file`)));
  assert.match(`${(await forks[1].diff()).patch}`, /\+ready 1/);
  assert.deepEqual((await forks[1].apply()).changed, ["file"]);
  assert.equal(fs.readFileSync(`${project}/file`, "utf8"), "ready 1\n");
  await assert.rejects(forks[0].apply(), ConflictError);
  await forks[1].close();
  assert.equal((await forks[1].verify()).status, "sealed");
  await forks[1].saveLog(`${top}/copy.jsonl`);
  assert.match(chock("verify", `${top}/copy.jsonl`), /^sealed/);
  await box.remove({ force: true });
});

test("a grant is in the events, and a stopped sandbox is attached", async () => {
  const box = await Sandbox.create();
  await box.grant({ env: { A: "granted" } });
  await box.stop();
  const kinds = [];
  for await (const { kind } of box.events({ follow: true })) kinds.push(kind);
  assert.deepEqual(kinds.filter((kind) => kind !== "seal"), ["start", "grant", "stop"]);
  assert.equal(`${(await (await Sandbox.attach(box.name)).run("echo $A")).stdout}`, "granted\n");
});

test("errors are typed", async () => {
  await assert.rejects(Sandbox.create({ memory: "lots" }), PolicyError);
  await assert.rejects(Sandbox.attach("missing"), StateError);
  await assert.rejects(Server.start(["no-such-program"]), LostError);
  await assert.rejects(Server.start(["sh", "-c", "echo Welcome; cat"]), /login script/);
  const server = await Server.start(["env", process.env.CHOCK_EXECUTABLE, "serve"]);
  const box = await Sandbox.create({ server });
  await server.close();
  await assert.rejects(box.run("true"), LostError);
});

test("a program that forgets its sandbox still exits", () => {
  const program = 'import { Sandbox } from "chock-sandbox"; await (await Sandbox.create()).run("true"); console.log("done")';
  assert.equal(`${execFileSync(process.execPath, ["--input-type=module", "-e", program])}`, "done\n");
});

test("every key is typed", () => {
  const declared = fs.readFileSync("src/values.ts", "utf8");
  const keys = Object.keys(JSON.parse(chock("policy", "schema")).properties).filter((key) => key !== "version");
  assert.deepEqual(keys.filter((key) => !declared.includes(` ${key.replace(/-(.)/g, (_, it) => it.toUpperCase())}?:`)), []);
});
