/** Chock refused or failed. A command that fails is no error: its result has the status. */
export class ChockError extends Error {
  override get name(): string {
    return this.constructor.name;
  }
}

/** The policy is invalid, or grants something that is not there. */
export class PolicyError extends ChockError {}
/** The sandbox does not exist, exists already, or is not running. */
export class StateError extends ChockError {}
/** The policy's approver did not allow the call. */
export class DeniedError extends ChockError {}
/** Nothing was applied, as the project changed the same paths, or the sandbox changed after the last diff. */
export class ConflictError extends ChockError {}
/** The server has gone. Its sandboxes have stopped. */
export class LostError extends ChockError {}

/** A layer could not be applied or kept, so the command did not run or was ended. */
export class LayerError extends ChockError {
  constructor(
    message: string,
    readonly layer: string | null,
  ) {
    super(message);
  }
}

/** A file in the sandbox. `code` is as Node's own, such as `ENOENT`. */
export class FileError extends ChockError {
  constructor(
    message: string,
    readonly code: string,
  ) {
    super(message);
  }
}
