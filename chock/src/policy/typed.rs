//! The commonest keys as methods, for a compiler to check. [`PolicyBuilder::set`] takes any key.

use std::path::Path;
use std::time::Duration;

use chock_policy::{Driver, Processes, Trace, Workspace};

use super::PolicyBuilder;

/// Each method sets the key of the same name. One for a list adds to it.
impl PolicyBuilder {
    /// Where the sandbox is built.
    #[must_use]
    pub fn driver(self, driver: Driver) -> Self {
        self.set("driver", driver.to_string())
    }

    /// What records each call's accesses.
    #[must_use]
    pub fn trace(self, tracer: Trace) -> Self {
        self.set("trace", tracer.to_string())
    }

    /// The container image that is the sandbox's root. It is pulled if need be.
    #[must_use]
    pub fn image(self, reference: &str) -> Self {
        self.set("image", reference)
    }

    /// The user that calls run as, such as `root`.
    #[must_use]
    pub fn user(self, user: &str) -> Self {
        self.set("user", user)
    }

    /// The directory to work on.
    #[must_use]
    pub fn project(self, directory: impl AsRef<Path>) -> Self {
        self.set("project", directory.as_ref())
    }

    /// The name by which `chock log` and `chock diff` know the sandbox.
    #[must_use]
    pub fn name(self, name: &str) -> Self {
        self.set("name", name)
    }

    /// How the throwaway copy of the project is made.
    #[must_use]
    pub fn workspace(self, kind: Workspace) -> Self {
        self.set("workspace", kind.to_string())
    }

    /// Whether calls work on the real project.
    #[must_use]
    pub fn in_place(self, is_on: bool) -> Self {
        self.set("in-place", is_on.to_string())
    }

    /// Whether calls see each other, and jobs outlive their call.
    #[must_use]
    pub fn processes(self, kind: Processes) -> Self {
        self.set("processes", kind.to_string())
    }

    /// A private home directory of this name, which outlasts the sandbox.
    #[must_use]
    pub fn home(self, name: &str) -> Self {
        self.set("home", name)
    }

    /// Lets calls read a file or directory.
    #[must_use]
    pub fn read(self, path: impl AsRef<Path>) -> Self {
        self.set("read", path.as_ref())
    }

    /// Lets calls change a file or directory, live.
    #[must_use]
    pub fn write(self, path: impl AsRef<Path>) -> Self {
        self.set("write", path.as_ref())
    }

    /// Hides the project's matching files.
    #[must_use]
    pub fn hide(self, glob: &str) -> Self {
        self.set("hide", glob)
    }

    /// Lets in project files that are hidden by default.
    #[must_use]
    pub fn show(self, glob: &str) -> Self {
        self.set("show", glob)
    }

    /// Sets a variable for every call.
    #[must_use]
    pub fn env(self, name: &str, value: &str) -> Self {
        self.set("env", format!("{name}={value}"))
    }

    /// Lets calls connect to a host, `*.domain`, address, range or `@preset`.
    #[must_use]
    pub fn allow(self, rule: &str) -> Self {
        self.set("allow", rule)
    }

    /// Refuses a host, whatever allows it.
    #[must_use]
    pub fn deny(self, rule: &str) -> Self {
        self.set("deny", rule)
    }

    /// Gives calls a placeholder in the variable `name`, and `host` this process's value of it.
    #[must_use]
    pub fn secret(self, name: &str, host: &str) -> Self {
        self.set("secret", format!("{name}@{host}"))
    }

    /// Whether the toolchains on `PATH` are granted.
    #[must_use]
    pub fn toolchains(self, is_on: bool) -> Self {
        self.set("toolchains", is_on.to_string())
    }

    /// Caps the sandbox's memory.
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        self.set("memory", format!("{bytes}B"))
    }

    /// Caps what the sandbox may write.
    #[must_use]
    pub fn disk(self, bytes: u64) -> Self {
        self.set("disk", format!("{bytes}B"))
    }

    /// Caps processes and threads.
    #[must_use]
    pub fn pids(self, count: u32) -> Self {
        self.set("pids", count.to_string())
    }

    /// Caps processor time, in processors.
    #[must_use]
    pub fn cpus(self, count: f64) -> Self {
        self.set("cpus", format!("{count:.3}"))
    }

    /// Ends a call that takes longer.
    #[must_use]
    pub fn timeout(self, time: Duration) -> Self {
        self.set("timeout", format!("{}ms", time.as_millis()))
    }
}
