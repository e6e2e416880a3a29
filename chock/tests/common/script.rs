//! Tests that are written as the shell commands which a user would type.

use anyhow::{Result, ensure};

use super::{Ran, Scene};

/// A repository with one commit, of `src/file` and `other`, by a user whose name is in their own settings.
pub const REPOSITORY: &str = "git config --global user.name Test; git config --global user.email test@example.test
    git config --global init.defaultBranch main; git config --global protocol.file.allow always
    git init -q; mkdir src; echo one >src/file; echo one >other; git add -A; git commit -qm first";

/// `run NAME SCRIPT` and `start NAME` use the rig's driver. `inside SCRIPT` is a call in the sandbox `box`. `same` and
/// `says` compare, `soon` tries until a command succeeds, and `fails` is a `!` that `sh -e` does not pass over. `box` and the
/// sandboxes in `$others` are stopped at the end.
const FUNCTIONS: &str = r#"
    chock() { "$CHOCK" "$@"; }
    run() { name=$1 script=$2; shift 2; chock run --name "$name" $DRIVER "$@" -- sh -ec "$script"; }
    start() { chock start "$@" $DRIVER; }
    inside() { chock exec box -- sh -ec "$1"; }
    same() { [ "$1" = "$2" ] || { printf 'expected: %s\nbut found: %s\n' "$2" "$1" >&2; exit 1; }; }
    says() { word=$1; shift; said=$("$@" 2>&1) || true; case $said in *"$word"*) ;; *) same "$said" "...$word...";; esac; }
    fails() { if "$@"; then echo "this did not fail: $*" >&2; exit 1; fi; }
    soon() { for _ in $(seq ${CHOCK_TIME_SCALE:-1}00); do "$@" && return; sleep 0.1; done; "$@"; }
    trap 'for name in box $others; do chock stop $name >/dev/null 2>&1 || true; done' EXIT
    set -x
"#;

impl Scene {
    /// Runs `script` on the host, in the project, and returns what it printed. It stops at the first failure.
    pub fn script(&self, script: &str) -> Result<String> {
        self.script_through(&["env"], script)
    }

    /// The same, with the shell started by the command `wrapper`.
    pub fn script_through(&self, wrapper: &[&str], script: &str) -> Result<String> {
        let mut shell = self.host(wrapper[0]);
        shell.args(&wrapper[1..]).arg("sh").env("CHOCK", &self.executable).env("DRIVER", self.driver_flags().join(" "));
        let ran = Ran::of(shell.args(["-ec", &[FUNCTIONS, script].concat()]))?;
        let lines: Vec<_> = ran.stderr.lines().collect();
        ensure!(ran.status == 0, "status {} after\n{}", ran.status, lines[lines.len().saturating_sub(25)..].join("\n"));
        Ok(ran.stdout)
    }

    /// The same in a fresh [`REPOSITORY`].
    pub fn in_repository(&self, script: &str) -> Result<()> {
        self.script(&format!("{REPOSITORY}\n{script}")).map(drop)
    }
}
