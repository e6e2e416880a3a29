import { type ChildProcessByStdio, spawn } from "node:child_process";
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import process from "node:process";
import { createInterface } from "node:readline";
import type { Readable, Writable } from "node:stream";
import { fileURLToPath } from "node:url";

import * as errors from "./errors.js";

const PROTOCOL = 1;
const MAX_REQUEST_BYTES = 16 << 20;
/** The server has Linux's numbers, which this machine may not. */
const CODES: Record<number, string> = {
  1: "EPERM", 2: "ENOENT", 13: "EACCES", 17: "EEXIST", 20: "ENOTDIR", 21: "EISDIR", 27: "EFBIG", 28: "ENOSPC",
  30: "EROFS", 36: "ENAMETOOLONG", 40: "ELOOP",
};
const KINDS: Record<string, typeof errors.ChockError> = {
  policy: errors.PolicyError,
  state: errors.StateError,
  denied: errors.DeniedError,
  conflict: errors.ConflictError,
};

interface Failure {
  message: string;
  data: { kind: string; layer?: string | null; errno?: number };
}

interface Waiting {
  resolve: (result: unknown) => void;
  reject: (error: Error) => void;
}

function toError({ message, data }: Failure): Error {
  if (data.kind === "file") return new errors.FileError(message, CODES[data.errno ?? 0] ?? "EIO");
  if (data.kind === "layer") return new errors.LayerError(message, data.layer ?? null);
  return new (KINDS[data.kind] ?? errors.ChockError)(message);
}

/** `CHOCK_EXECUTABLE`, else the `chock` that came with this package, else the one on `PATH`. */
function executable(): string {
  const own = fileURLToPath(new URL("../bin/chock", import.meta.url));
  return process.env.CHOCK_EXECUTABLE ?? (process.platform === "linux" && existsSync(own) ? own : "chock");
}

/** A `chock serve` process. Its sandboxes stop when it is closed, or when this process ends in any way. */
export class Server {
  static #shared: Promise<Server> | undefined;
  /** The public key of that machine's seals, for `chock verify --key`. */
  key = "";
  readonly #child: ChildProcessByStdio<Writable, Readable, null>;
  readonly #waiting = new Map<number, Waiting>();
  readonly #closed: Promise<void>;
  #nextId = 0;
  #end: Error | undefined;

  private constructor(
    [program = "", ...words]: readonly string[],
    readonly isLocal: boolean,
  ) {
    // Ctrl-C is for this program to act on. A command such as ssh may need the terminal.
    this.#child = spawn(program, words, { stdio: ["pipe", "pipe", "inherit"], detached: isLocal });
    this.#closed = new Promise((resolve) => this.#child.on("close", () => resolve()));
    this.#child.on("error", (error) => this.#lose(`cannot start ${program}: ${error.message}`));
    // The end of its output says the same.
    this.#child.stdin.on("error", () => undefined);
    const lines = createInterface({ input: this.#child.stdout });
    lines.on("line", (line) => this.#hear(line)).on("close", () => this.#lose("the server has ended"));
  }

  /** `command` starts it elsewhere, as `["ssh", HOST, "chock", "serve"]` does. Paths are then that machine's. */
  static async start(command?: readonly string[]): Promise<Server> {
    const server = new Server(command ?? [executable(), "serve"], command === undefined);
    const hello = await server.request<{ protocol: number; key: string }>("hello", {});
    if (hello.protocol !== PROTOCOL) {
      await server.close();
      throw new errors.LostError("the server is of another version; upgrade the older of the two");
    }
    server.key = hello.key;
    return server;
  }

  /** This process's own. A caller gets another after one has ended. */
  static shared(): Promise<Server> {
    const forget = (): void => (Server.#shared = undefined);
    if (!Server.#shared) {
      Server.#shared = Server.start();
      void Server.#shared.then((server) => server.#closed).then(forget, forget);
    }
    return Server.#shared;
  }

  request<T>(method: string, params: object): Promise<T> {
    const id = this.#nextId++;
    const line = Buffer.from(JSON.stringify({ jsonrpc: "2.0", id, method, params }, wellFormed) + "\n");
    return new Promise<T>((resolve, reject) => {
      if (this.#end) throw this.#end;
      // The server could not say which request a line was that it cannot read.
      if (line.length > MAX_REQUEST_BYTES) throw new errors.ChockError("the request is over 16 MiB; pass the data as input");
      this.#waiting.set(id, { resolve: (result) => resolve(result as T), reject });
      this.#holdProcess(true);
      this.#child.stdin.write(line);
    });
  }

  /** Stops its sandboxes, and waits for that. Their changes and logs stay. */
  async close(): Promise<void> {
    this.#child.stdin.end();
    this.#holdProcess(true);
    await this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** An idle server must not keep Node from exiting. */
  #holdProcess(isHeld: boolean): void {
    for (const handle of [this.#child, this.#child.stdin as Socket, this.#child.stdout as Socket]) {
      handle[isHeld || this.#child.stdin.writableEnded ? "ref" : "unref"]();
    }
  }

  #hear(line: string): void {
    try {
      const { id, result, error } = JSON.parse(line) as { id: number; result?: unknown; error?: Failure };
      const waiting = this.#waiting.get(id);
      this.#waiting.delete(id);
      this.#holdProcess(this.#waiting.size > 0);
      if (error) waiting?.reject(toError(error));
      else waiting?.resolve(result);
    } catch {
      this.#lose(`the server printed ${JSON.stringify(line.slice(0, 80))}; a login script must print nothing`);
    }
  }

  #lose(cause: string): void {
    this.#end ??= new errors.LostError(cause);
    for (const { reject } of this.#waiting.values()) reject(this.#end);
    this.#waiting.clear();
    this.#child.stdin.end();
  }
}

/** Half of a surrogate pair would make the whole line unreadable. */
function wellFormed(_key: string, value: unknown): unknown {
  if (typeof value === "string" && /\p{Surrogate}/u.test(value)) throw new errors.ChockError("a string is not valid Unicode");
  return value;
}
