//! The command line. Standard output belongs to the command, or to what was asked for; Chock speaks on standard error.

mod apply;
mod approve;
mod audit;
mod caller;
mod changes;
mod diff;
mod doctor;
pub mod exposure;
mod image;
mod images;
mod import;
pub mod manuals;
mod mcp;
mod options;
mod persistent;
mod policy;
mod run;
mod screen;
mod serve;
mod table;
mod terminal;
mod undo;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::Result;
use crate::exit::REFUSED;

#[derive(Debug, Parser)]
#[command(name = "chock", version, about, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Action,
}

const EXIT_STATUS: &str = "Exit status: the command's own; 128+N if signal N ended it; 124 for a time-out; 125 if chock \
    refused or failed; 126 or 127 if the command could not be run or found.";

// Building every command's flags would take a millisecond of each start.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum Action {
    /// Run one command in a new sandbox
    Run(run::Run),
    /// Start a sandbox that stays
    Start(persistent::Start),
    /// Run a command in a sandbox that stays
    Exec(persistent::Exec),
    /// Add to the policy of a sandbox that runs
    Grant(persistent::Grant),
    /// List a sandbox's calls and their processes
    Ps(persistent::Processes),
    /// Copy files into a sandbox or out of it
    Cp(persistent::Copy),
    /// List or remove the home directories made with `--home`
    Homes(persistent::Homes),
    /// Stop a sandbox, and keep its changes
    Stop(persistent::Stop),
    /// Serve one sandbox to an agent, as an MCP server on standard input and output
    Mcp(mcp::Mcp),
    /// Serve many sandboxes to a Python or TypeScript client, on standard input and output
    Serve(serve::Serve),
    /// Answer, on this terminal, the questions of sandboxes with `--approve prompt`
    Approve,
    /// Save a running sandbox's state, or list or remove what was saved
    Checkpoint(persistent::Checkpoint),
    /// Take a sandbox back to a checkpoint
    Restore(persistent::Restore),
    /// Make running copies of a sandbox or of a checkpoint
    Fork(persistent::Fork),
    /// Get a container image, or the latest of one
    Pull(images::Pull),
    /// List or remove container images
    Images(images::Images),
    /// List sandboxes
    Ls(persistent::List),
    /// Remove sandboxes, with their logs
    Rm(persistent::Remove),
    /// Remove what finished runs have left, and what applies have replaced
    Prune(persistent::Prune),
    /// Read, filter, follow or export the audit log
    Log(audit::Log),
    /// Check that an audit log is whole and unchanged
    Verify(audit::Verify),
    /// Draw the audit log as one HTML page
    Report(audit::Report),
    /// Name the rule that decides on a path or a destination
    Why(audit::Why),
    /// Run a command confined, and propose grants for what it was refused
    Learn(audit::Learn),
    /// Write, check, understand and trust a policy
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Try each layer on this host, and give the fix for what fails
    Doctor(doctor::Doctor),
    /// Inside a call: connect standard input and output to a host, through the broker
    Connect {
        #[arg(value_name = "HOST:PORT")]
        destination: String,
    },
    /// Show what a sandbox changed in its copy of the project
    Diff(diff::Show),
    /// Bring a sandbox's changes into the project
    Apply(apply::Apply),
    /// Take back the last apply
    Undo(undo::Undo),
    /// Build the microVM's guest kernel; this makes no container image
    #[command(subcommand)]
    Image(image::Image),
    /// Print a shell's completions for chock
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Action {
    fn perform(self) -> Result<u8> {
        match self {
            Self::Run(run) => run.perform(),
            Self::Start(start) => start.perform(),
            Self::Exec(exec) => exec.perform(),
            Self::Grant(grant) => grant.perform(),
            Self::Ps(processes) => processes.perform(),
            Self::Cp(copy) => copy.perform(),
            Self::Homes(homes) => homes.perform(),
            Self::Stop(stop) => stop.perform(),
            Self::Mcp(mcp) => mcp.perform(),
            Self::Serve(serve) => serve.perform(),
            Self::Approve => approve::perform(),
            Self::Checkpoint(checkpoint) => checkpoint.perform(),
            Self::Restore(restore) => restore.perform(),
            Self::Fork(fork) => fork.perform(),
            Self::Pull(pull) => pull.perform(),
            Self::Images(images) => images.perform(),
            Self::Ls(list) => list.perform(),
            Self::Rm(remove) => remove.perform(),
            Self::Prune(prune) => prune.perform(),
            Self::Log(log) => log.perform(),
            Self::Verify(verify) => verify.perform(),
            Self::Report(report) => report.perform(),
            Self::Why(why) => why.perform(),
            Self::Learn(learn) => learn.perform(),
            Self::Policy(policy) => policy.perform(),
            Self::Doctor(doctor) => doctor.perform(),
            Self::Connect { destination } => crate::connect::connect(&destination).map(|()| 0),
            Self::Diff(diff) => diff.perform(),
            Self::Apply(apply) => apply.perform(),
            Self::Undo(undo) => undo.perform(),
            Self::Image(image) => image.perform(),
            Self::Completions { shell } => table::print(manuals::completions(Cli::command(), shell)).map(|()| 0),
        }
    }
}

/// Tells the user something. A closed standard error is no reason to fail.
fn say(message: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "chock: {message}");
}

/// `CHOCK_LOG=debug` shows the steps of starting a sandbox, and a guest's console.
fn start_tracing() {
    if let Some(level) = std::env::var("CHOCK_LOG").ok().and_then(|level| level.parse::<tracing::Level>().ok()) {
        let timer = tracing_subscriber::fmt::time::uptime();
        tracing_subscriber::fmt().with_max_level(level).with_timer(timer).with_writer(std::io::stderr).init();
    }
}

pub fn main() -> ExitCode {
    // `chock exec` starts no sandbox, and is run often enough for a fork to count. For the rest, the spawner is forked
    // before any policy or secret is read.
    let needs_spawner = std::env::args_os().nth(1).is_none_or(|command| command != "exec");
    let initialised = if needs_spawner { crate::init() } else { Ok(()) };
    let status = initialised.and_then(|()| {
        start_tracing();
        if manuals::write_if_asked(Cli::command)? {
            return Ok(0);
        }
        match Cli::try_parse() {
            Ok(cli) => cli.command.perform(),
            Err(usage) => {
                _ = usage.print();
                Ok(if usage.use_stderr() { REFUSED } else { 0 })
            }
        }
    });
    crate::spawner::stop();
    ExitCode::from(status.unwrap_or_else(|error| {
        say(error);
        REFUSED
    }))
}
