export * from "./errors.js";
export { Process } from "./process.js";
export { Sandbox } from "./sandbox.js";
export { Server } from "./server.js";
export type * from "./values.js";
