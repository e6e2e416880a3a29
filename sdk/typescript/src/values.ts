/** A line for the sandbox's shell, or a program and its arguments. */
export type Command = string | readonly string[];
export type Content = string | Uint8Array;
/** A record of the audit log. `chock log --schema` describes it. */
export type Event = { kind: string } & Record<string, unknown>;

/** The keys that a running sandbox takes. */
export interface Grants {
  read?: readonly string[];
  write?: readonly string[];
  env?: Readonly<Record<string, string>> | readonly string[];
  allow?: readonly string[];
  deny?: readonly string[];
  resolve?: readonly string[];
}

/** The keys of `chock.toml`, in camel case. `policy` names such a file. */
export interface Policy extends Grants {
  policy?: string;
  driver?: "native" | "microvm";
  trace?: "ebpf" | "syscall" | "off";
  boot?: "snapshot" | "cold";
  image?: string;
  user?: string;
  project?: string;
  noProject?: boolean;
  name?: string;
  workspace?: "overlay" | "copy";
  inPlace?: boolean;
  processes?: "separate" | "shared";
  home?: string;
  hide?: readonly string[];
  show?: readonly string[];
  credential?: readonly string[];
  device?: readonly string[];
  approve?: string;
  approveTimeout?: string | number;
  approveFor?: "all" | "hosts";
  toolchains?: boolean;
  debug?: boolean;
  memory?: string;
  pids?: number;
  cpus?: number;
  disk?: string;
  files?: number;
  timeout?: string | number;
  audit?: string;
  keepLogs?: string;
  publish?: readonly number[];
  secret?: readonly string[];
  secretFrom?: readonly string[];
  secretRequest?: readonly string[];
  proxy?: string;
  proxyCredentials?: string;
  noProxy?: readonly string[];
  caFile?: readonly string[];
}

export interface CallOptions {
  cwd?: string;
  env?: Readonly<Record<string, string>>;
  user?: string;
  /** It cannot extend the policy's. */
  timeoutMs?: number;
  /** Aborting kills the call. */
  signal?: AbortSignal;
}

/** As the options of `chock diff` and `chock apply`. */
export interface Choice {
  paths?: readonly string[];
  ignored?: boolean;
  held?: boolean;
  skipConflicts?: boolean;
}

export interface Output {
  stdout: Buffer;
  stderr: Buffer;
}

export interface Result extends Output {
  /** The command's own; 128 plus the signal that ended it; or 124 for a time-out. */
  status: number;
  timedOut: boolean;
  signal: number | null;
  /** What the sandbox refused or cut short. They are for the operator, as one may name a path of the host's. */
  notes: string[];
  /** Whether an output went past the limit. Its end is kept. */
  truncated: boolean;
}

export interface Changes {
  changed: string[];
  /** Files that the host would run by itself. They are applied only if they are named. */
  held: string[];
  conflicts: string[];
  notes: string[];
}

export interface Verdict {
  status: "sealed" | "unsealed" | "tampered";
  records: number;
  reason: string | null;
}
