import { OUTPUT_LIMIT, type Stream } from "./stream.js";
import type { Content, Output, Result } from "./values.js";

/** A call that has started. Iterate over it for its output, which waits until it is read. */
export class Process {
  readonly #stream: Stream;

  constructor(stream: Stream) {
    this.#stream = stream;
  }

  [Symbol.asyncIterator](): AsyncIterator<Output> {
    return this.#stream.read(false);
  }

  /** Resolves once the call has taken it. */
  write(data: Content): Promise<void> {
    return this.#stream.write(data, false);
  }

  closeStdin(): Promise<void> {
    return this.#stream.write("", true);
  }

  /** Signals its process group. The number is Linux's. */
  async signal(signal: number): Promise<void> {
    await this.#stream.ask("signal", { signal });
  }

  async resize(rows: number, columns: number): Promise<void> {
    await this.#stream.ask("resize", { rows, columns });
  }

  /** Ends all of its processes. */
  async kill(): Promise<void> {
    await this.#stream.ask("cancel");
  }

  /** The result has the output that was not read yet. Its input stays open. */
  wait(outputLimit: number = OUTPUT_LIMIT): Promise<Result> {
    return this.#stream.finish(outputLimit);
  }
}
