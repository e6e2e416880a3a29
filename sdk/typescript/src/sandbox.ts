import { writeFile } from "node:fs/promises";
import process from "node:process";
import { buffer } from "node:stream/consumers";

import { Process } from "./process.js";
import { Server } from "./server.js";
import { OUTPUT_LIMIT, Stream } from "./stream.js";
import type { CallOptions, Changes, Choice, Command, Content, Event, Grants, Policy, Result, Verdict } from "./values.js";

interface Opened {
  sandbox: string;
  directory: string;
  notes: string[];
}

interface Connection {
  server?: Server;
  /** Values for `secret` that are not in `process.env`. */
  secrets?: Readonly<Record<string, string>>;
}

function inSnakeCase(options: object): Record<string, unknown> {
  const rename = (key: string): string => key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  return Object.fromEntries(Object.entries(options).map(([key, value]) => [rename(key), value]));
}

function toKeys({ env = [], ...rest }: Policy): Record<string, unknown> {
  return { ...inSnakeCase(rest), env: Array.isArray(env) ? env : Object.entries(env).map((pair) => pair.join("=")) };
}

function directoryFor(server: Server): string | null {
  return server.isLocal ? process.cwd() : null;
}

/** A throwaway copy of a project or an image, an empty network and a log, in which calls run. */
export class Sandbox {
  /** As `chock log` and `chock diff` know it. */
  readonly name: string;
  /** Where calls and relative paths start. */
  readonly directory: string;
  /** What Chock had to say as it started, and as it was closed. */
  readonly notes: string[];
  readonly #server: Server;

  private constructor(server: Server, { sandbox, directory, notes }: Opened) {
    [this.#server, this.name, this.directory, this.notes] = [server, sandbox, directory, notes];
  }

  /** It has no project unless one is named. */
  static async create({ server, secrets, ...policy }: Policy & Connection = {}): Promise<Sandbox> {
    server ??= await Server.shared();
    const names = (policy.secret ?? []).map((rule) => rule.split("@")[0] ?? "");
    const own = Object.fromEntries(names.map((name) => [name, process.env[name]]));
    const keys = toKeys({ ...policy, processes: policy.processes ?? "shared" });
    const params = { policy: keys, secrets: { ...own, ...secrets }, directory: directoryFor(server) };
    return new Sandbox(server, await server.request("create", params));
  }

  /** One that has stopped starts again. One that another process runs stays that process's. */
  static async attach(name: string, { server, secrets }: Connection = {}): Promise<Sandbox> {
    server ??= await Server.shared();
    return new Sandbox(server, await server.request("attach", { sandbox: name, secrets }));
  }

  /** Runs a call to its end. */
  async run(command: Command, options: CallOptions & { input?: Content; outputLimit?: number } = {}): Promise<Result> {
    const { input, outputLimit = OUTPUT_LIMIT, signal, ...rest } = options;
    const stream = new Stream(this.#server);
    const abort = (): void => stream.tell("cancel");
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort);
    try {
      await this.#call(stream, command, rest, { stdin: input !== undefined, gather: input === undefined });
      // The call may end before it has read all of it.
      if (input !== undefined) stream.write(input, true).catch(() => undefined);
      const result = await stream.finish(outputLimit);
      signal?.throwIfAborted();
      return result;
    } finally {
      signal?.removeEventListener("abort", abort);
      stream.close();
    }
  }

  /** `terminal` gives it one of so many rows and columns. */
  async start(command: Command, options: CallOptions & { terminal?: readonly [number, number] } = {}): Promise<Process> {
    const { terminal, signal, ...rest } = options;
    const stream = new Stream(this.#server);
    signal?.throwIfAborted();
    signal?.addEventListener("abort", () => stream.tell("cancel"), { once: true });
    return new Process(await this.#call(stream, command, rest, { stdin: true, terminal }));
  }

  /** For a file of any size. */
  async *download(path: string, { user }: { user?: string } = {}): AsyncGenerator<Buffer> {
    yield* (await this.#open("read_file", { path, user })).bytes(true);
  }

  readFile(path: string, options: { user?: string } = {}): Promise<Buffer> {
    return buffer(this.download(path, options));
  }

  /** Makes its directories. A readable stream is passed on in pieces. */
  async writeFile(path: string, content: Content | AsyncIterable<Content>, { user }: { user?: string } = {}): Promise<void> {
    const stream = await this.#open("write_file", { path, user });
    try {
      const isWhole = typeof content === "string" || content instanceof Uint8Array;
      for await (const piece of isWhole ? [content] : content) await stream.write(piece, false);
      await stream.write("", true);
      await stream.finish(0);
    } finally {
      stream.close();
    }
  }

  /** Adds to the policy, and gives warnings. */
  grant(grants: Grants): Promise<string[]> {
    return this.#tell("grant", { policy: toKeys(grants), directory: directoryFor(this.#server) });
  }

  /** The next `apply` refuses whatever the sandbox changes after this. */
  async diff(choice: Choice = {}): Promise<Changes & { patch: Buffer }> {
    const stream = new Stream(this.#server);
    const changes = await stream.ask<Changes>("diff", { sandbox: this.name, choice: inSnakeCase(choice) });
    return { ...changes, patch: await buffer(stream.bytes(true)) };
  }

  /** Brings the changes into the project: all that were chosen, or none. */
  apply(choice: Choice = {}): Promise<Changes> {
    return this.#ask("apply", { choice: inSnakeCase(choice) });
  }

  undo(): Promise<Changes> {
    return this.#ask("undo");
  }

  /** Gives notes on what it leaves out. */
  checkpoint(tag: string): Promise<string[]> {
    return this.#tell("checkpoint", { tag });
  }

  restore(tag: string): Promise<string[]> {
    return this.#tell("restore", { tag });
  }

  /** Running copies, of it as it is or of a checkpoint. They outlive it. */
  async fork(count = 1, { checkpoint }: { checkpoint?: string } = {}): Promise<Sandbox[]> {
    const { forks, notes } = await this.#ask<{ forks: Opened[]; notes: string[] }>("fork", { count, tag: checkpoint });
    return forks.map((fork) => new Sandbox(this.#server, { ...fork, notes: [...notes, ...fork.notes] }));
  }

  /** The log's records from the first: those that there are, or with `follow` all until the sandbox stops. */
  async *events({ follow = false }: { follow?: boolean } = {}): AsyncGenerator<Event> {
    const decoder = new TextDecoder();
    let rest = "";
    for await (const piece of (await this.#open("log", { follow })).bytes(false)) {
      const lines = (rest + decoder.decode(piece, { stream: true })).split("\n");
      rest = lines.pop() ?? "";
      yield* lines.map((line) => JSON.parse(line) as Event);
    }
  }

  /** Copies the log to this machine. It is sealed once the sandbox has stopped. */
  async saveLog(path: string): Promise<void> {
    await writeFile(path, (await this.#open("log", {})).bytes(true));
  }

  verify(): Promise<Verdict> {
    return this.#ask("verify");
  }

  /** Keeps all its files, for `attach`. */
  stop(): Promise<string[]> {
    return this.#tell("stop");
  }

  /** Stops it. Its log and its changes to the project stay; the rest only if it was given a name. */
  async close(): Promise<void> {
    this.notes.push(...(await this.#tell("release")));
  }

  /** Stops it, and removes it with its log. Only `force` drops changes and checkpoints. */
  async remove({ force = false }: { force?: boolean } = {}): Promise<void> {
    await this.#ask("remove", { force });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #ask<T>(method: string, params: object = {}): Promise<T> {
    return this.#server.request(method, { sandbox: this.name, ...params });
  }

  async #tell(method: string, params: object = {}): Promise<string[]> {
    return (await this.#ask<{ notes: string[] }>(method, params)).notes;
  }

  #open(method: string, params: object): Promise<Stream> {
    return new Stream(this.#server).open(method, { sandbox: this.name, ...params });
  }

  #call(stream: Stream, command: Command, { timeoutMs, ...options }: CallOptions, more: object): Promise<Stream> {
    const timeout = timeoutMs === undefined ? null : timeoutMs / 1000;
    return stream.open("run", { sandbox: this.name, command, timeout, ...options, ...more });
  }
}
