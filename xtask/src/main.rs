//! Chock's development tasks. Each sets up what it lacks; `docs/development.md` describes them.

mod apt;
mod bench;
mod consumers;
mod cross;
mod debian;
mod demo;
mod deny;
mod dist;
mod ebpf;
mod faults;
mod fuzz;
mod gate;
mod hook_managers;
mod hosts;
mod image;
mod lab;
mod newcomer;
mod nobody;
mod packages;
mod process;
mod projects;
mod sdk;
mod soak;
mod sys;
mod test;
mod weaken;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// As with `chock` itself, so that a broken rig is not mistaken for the status of the command that it ran.
const TASK_FAILED: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Chock's development tasks")]
enum Task {
    /// Run a real command through the whole stack, and show what it touched
    Demo(demo::Arguments),
    /// Run every check, installing what is missing
    Test(test::Arguments),
    /// Run the escape suite and the benchmarks, and fail if either does worse than its baseline
    Gate(gate::Arguments),
    /// Run the native suite as an ordinary user on other kernels and settings, in the lab
    Hosts(hosts::Arguments),
    /// Kill processes and fill disks, in more rounds than the checks do
    Faults(faults::Arguments),
    /// Weaken each guard in turn in a scratch build, and see that its cases escape
    Weaken(weaken::Arguments),
    /// Measure chock beside its peers
    Bench(bench::Arguments),
    /// Fuzz the code that parses what comes out of a sandbox or with a project
    Fuzz(fuzz::Arguments),
    /// Run 10,000 calls and a gigabyte through one sandbox, and check that nothing grows
    Soak(soak::Arguments),
    /// Build the guest image unless it is cached, and print the kernel's path
    Image(cross::Target),
    /// Make a tarball and a .deb in target/dist
    Dist(dist::Arguments),
    /// Install the last commit with `cargo install --git`, and use it as a new user would
    TryInstall(dist::trial::Arguments),
    /// Rebuild the committed BPF object from its sources
    Ebpf(ebpf::Arguments),
    /// Run a command as root in a virtual machine where KVM, BPF LSM and cgroup v2 work
    Lab(lab::Arguments),
    #[command(hide = true)]
    Newcomer(newcomer::Arguments),
    #[command(hide = true)]
    LabInit,
    #[command(hide = true)]
    LabShare(lab::share::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(arguments) => demo::main(&arguments),
        Task::Test(arguments) => test::main(&arguments),
        Task::Gate(arguments) => gate::main(&arguments),
        Task::Hosts(arguments) => hosts::main(&arguments),
        Task::Faults(arguments) => faults::main(&arguments),
        Task::Weaken(arguments) => weaken::main(&arguments),
        Task::Bench(arguments) => bench::main(&arguments),
        Task::Fuzz(arguments) => fuzz::main(&arguments),
        Task::Soak(arguments) => soak::main(&arguments),
        Task::Image(target) => image::main(&target),
        Task::Dist(arguments) => dist::main(&arguments),
        Task::TryInstall(arguments) => dist::trial::from_git(&arguments),
        Task::Newcomer(arguments) => newcomer::main(&arguments),
        Task::Ebpf(arguments) => ebpf::main(arguments),
        Task::Lab(arguments) => lab::main(arguments),
        Task::LabInit => lab::init::main(),
        Task::LabShare(arguments) => lab::share::main(&arguments),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        TASK_FAILED
    }))
}
