import type { Server } from "./server.js";
import type { Content, Output, Result } from "./values.js";

export const OUTPUT_LIMIT = 64 << 20;
const PIECE_BYTES = 1 << 20;

interface Chunk {
  stdout: string;
  stderr: string;
  last: boolean;
  exit: { status: number; signal: number | null; timed_out: boolean; notes: string[] } | null;
}

/** The last so many bytes of an output. */
class Tail {
  #pieces: Buffer[] = [];
  #kept = 0;
  isTruncated = false;

  constructor(readonly limit: number) {}

  add(piece: Buffer): void {
    this.#pieces.push(piece);
    this.#kept += piece.length;
    this.isTruncated ||= this.#kept > this.limit;
    if (this.#kept > 2 * this.limit) [this.#pieces, this.#kept] = [[this.bytes()], this.limit];
  }

  bytes(): Buffer {
    return Buffer.concat(this.#pieces).subarray(Math.max(0, this.#kept - this.limit));
  }
}

/** A call, a file, a patch or a log, on the server. What is not read holds its writer back. */
export class Stream {
  static #nextId = 0;
  readonly #id = Stream.#nextId++;
  #unread: Chunk | undefined;
  #last: Chunk | undefined;
  #writing: Promise<unknown> = Promise.resolve();

  constructor(readonly server: Server) {}

  ask<T>(method: string, params: object = {}): Promise<T> {
    return this.server.request(method, { stream: this.#id, ...params });
  }

  async open(method: string, params: object): Promise<this> {
    this.#unread = await this.ask<Chunk>(method, params);
    return this;
  }

  async *read(gather: boolean): AsyncGenerator<Output> {
    while (!this.#last) {
      const chunk = this.#unread ?? (await this.ask<Chunk>("read", { gather }));
      [this.#unread, this.#last] = [undefined, chunk.last ? chunk : undefined];
      const [stdout, stderr] = [Buffer.from(chunk.stdout, "base64"), Buffer.from(chunk.stderr, "base64")];
      if (stdout.length + stderr.length > 0) yield { stdout, stderr };
    }
  }

  /** For a stream that is of no use once its reader stops. */
  async *bytes(gather: boolean): AsyncGenerator<Buffer> {
    try {
      for await (const { stdout } of this.read(gather)) yield stdout;
    } finally {
      this.close();
    }
  }

  /** Writes go in the order of their calls, whether or not each is awaited. */
  write(content: Content, end: boolean): Promise<void> {
    const written = this.#writing.then(async () => {
      const bytes = Buffer.from(content);
      for (let start = 0; start < bytes.length; start += PIECE_BYTES) {
        await this.ask("write", { data: bytes.toString("base64", start, start + PIECE_BYTES) });
      }
      if (end) await this.ask("write", { end });
    });
    this.#writing = written.catch(() => undefined);
    return written;
  }

  async finish(limit: number): Promise<Result> {
    const [stdout, stderr] = [new Tail(limit), new Tail(limit)];
    for await (const output of this.read(true)) {
      stdout.add(output.stdout);
      stderr.add(output.stderr);
    }
    const { timed_out: timedOut, ...exit } = this.#last!.exit!;
    return { ...exit, timedOut, stdout: stdout.bytes(), stderr: stderr.bytes(), truncated: stdout.isTruncated || stderr.isTruncated };
  }

  /** It fails only if the server has gone, and then so has the stream. */
  tell(method: "cancel" | "close"): void {
    this.ask(method).catch(() => undefined);
  }

  close(): void {
    if (!this.#last) this.tell("close");
  }
}
