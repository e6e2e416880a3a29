//! A guest that runs: starting its monitor, and explaining its death.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::thread::JoinHandle;

use chock_common::{Context as _, lock};
use chock_image::{Image, SnapshotSlot};
use chock_policy::plan::Node;
use chock_vmm::{PageMap, Saved};
use chock_wire::agent::{Freshness, Request};
use chock_wire::{Extension, Failure, packet};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::RecvFlags;
use rustix::pipe::{PipeFlags, pipe_with};

use super::agent::Agent;
use super::later_grants::LaterGrants;
use super::monitor::{self, Blueprint, MONITOR, Shape};
use super::saving::Saver;
use super::shares::Shares;
use crate::driver::interface::{KnownDisk, Machine, Memory};
use crate::error::{Error, Result, printable};
use crate::spawner;
use crate::spawner::Launcher;

const KEPT_CONSOLE_BYTES: usize = 8 * 1024;
const SHOWN_CONSOLE_LINES: usize = 12;
const PANIC: &str = "Kernel panic";

#[derive(Debug)]
pub struct Guest {
    launcher: Launcher,
    /// It has the socket on which the monitor takes requests, and says why it ended.
    saver: Saver,
    agent: Agent,
    /// Where its file server asks about names.
    questions: OwnedFd,
    later_grants: LaterGrants,
    /// How it started, for the log.
    origin: &'static str,
    snapshot: Option<SnapshotSlot>,
    can_save: bool,
    console: Mutex<Option<JoinHandle<VecDeque<u8>>>>,
}

/// What a guest's memory comes from.
pub enum Origin {
    Cold { kernel: File, initramfs: File },
    Snapshot { pages: File, saved: Saved, slot: SnapshotSlot },
    Checkpoint { pages: File, saved: Saved },
    Fork { pages: File, saved: Saved },
}

fn no_image(error: chock_image::Error) -> Error {
    Error::in_layer("image", error)
}

impl Origin {
    pub fn cold() -> Result<Self> {
        let kernel = Image::open().map_err(no_image)?.into_kernel();
        Ok(Self::Cold { kernel, initramfs: chock_image::initramfs_of_this_program().map_err(no_image)? })
    }
}

fn keep_tail(console: OwnedFd) -> VecDeque<u8> {
    let (mut console, mut tail, mut buffer) = (File::from(console), VecDeque::new(), [0; 4096]);
    while let Ok(count @ 1..) = console.read(&mut buffer) {
        tracing::debug!(target: "chock::console", "{}", printable(&String::from_utf8_lossy(&buffer[..count]), buffer.len()));
        tail.extend(&buffer[..count]);
        tail.drain(..tail.len().saturating_sub(KEPT_CONSOLE_BYTES));
    }
    tail
}

pub fn spawn_monitor(
    shape: Shape,
    origin: Origin,
    shares: Shares,
    can_save: bool,
    (kvm, disk): (&File, &File),
    link: OwnedFd,
) -> Result<Guest> {
    let mut continues = None;
    let (origin, files, resume, snapshot) = match origin {
        Origin::Cold { kernel, initramfs } => ("cold", vec![kernel, initramfs], None, None),
        Origin::Snapshot { pages, saved, slot } => ("snapshot", vec![pages], Some((saved, false)), Some(slot)),
        Origin::Fork { pages, saved } => ("fork", vec![pages], Some((saved, false)), None),
        Origin::Checkpoint { pages, saved } => {
            continues = Some(saved.map.clone());
            ("checkpoint", vec![pages], Some((saved, true)), None)
        }
    };
    let blueprint = Blueprint { shape, shares, resume, can_save };
    let open = || -> io::Result<_> {
        let mut file = File::from(memfd_create("blueprint", MemfdFlags::CLOEXEC)?);
        file.write_all(&postcard::to_stdvec(&blueprint).map_err(io::Error::other)?)?;
        file.rewind()?;
        let console = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&console.1, true)?;
        Ok((file, packet::pair()?, console))
    };
    let (blueprint, (report, inner_report), (console, inner_console)) = open().doing("prepare the monitor")?;
    let console = crate::background::spawn("chock-console", || keep_tail(console))?;
    let (questions, inner_questions) = packet::pair().doing("prepare the monitor")?;
    let (grants, inner_grants) = packet::pair().doing("prepare the monitor")?;
    let always = [
        blueprint.as_fd(),
        inner_report.as_fd(),
        link.as_fd(),
        kvm.as_fd(),
        disk.as_fd(),
        inner_console.as_fd(),
        inner_questions.as_fd(),
        inner_grants.as_fd(),
    ];
    let descriptors: Vec<_> = always.into_iter().chain(files.iter().map(AsFd::as_fd)).collect();
    Ok(Guest {
        launcher: spawner::spawn(MONITOR, &descriptors)?,
        saver: Saver::new(report, continues),
        agent: Agent::default(),
        questions,
        later_grants: LaterGrants::new(grants),
        origin,
        snapshot,
        can_save,
        console: Mutex::new(Some(console)),
    })
}

impl Machine for Guest {
    fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    fn explain_end(&self, what: &str) -> Error {
        let mut report = [0; 16 * 1024];
        let report = rustix::net::recv(&self.saver.socket, &mut report, RecvFlags::DONTWAIT)
            .map_or(&[][..], |(count, _)| &report[..count]);
        let cause = match postcard::from_bytes::<std::result::Result<String, Failure>>(report) {
            Ok(Err(failure)) => return failure.into(),
            Ok(Ok(stop)) => printable(&stop, 200),
            Err(_) => "its monitor was killed".into(),
        };
        let tail = lock(&self.console).take().and_then(|console| console.join().ok()).unwrap_or_default();
        let tail = String::from_utf8_lossy(&Vec::from(tail)).into_owned();
        let shown: String = telling_lines(&tail).iter().map(|line| format!("\n  | {}", printable(line, 200))).collect();
        Error::in_layer("guest", format_args!("the guest {what} ({cause}){shown}"))
    }

    /// The snapshot may be to blame.
    fn explain_failed_boot(&self, error: Error) -> Error {
        let Some(snapshot) = &self.snapshot else { return error };
        snapshot.discard();
        let remedy = "its snapshot will be made anew, and `--boot cold` does without one";
        Error::in_layer(error.layer().unwrap_or("guest"), format_args!("{error}\n{remedy}"))
    }

    fn describe(&self, enforced: &mut serde_json::Value) {
        enforced["boot"] = self.origin.into();
        enforced["monitor"] = serde_json::json!({ "seccomp": monitor::filter(self.can_save).report() });
    }

    fn name_filter(&self) -> Option<&OwnedFd> {
        Some(&self.questions)
    }

    fn open_stream(&self, port: u32) -> Result<Option<OwnedFd>> {
        if port == chock_wire::agent::PORT { self.agent.accept().map(Some) } else { Ok(None) }
    }

    fn prepare_grants(&self, nodes: Vec<Node>, extension: &mut Extension) -> Result<()> {
        self.later_grants.prepare(nodes, extension)
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(self)
    }
}

impl Memory for Guest {
    fn freeze(&self) -> Result<()> {
        self.agent.ask(&self.launcher, "write its files to its disk and pause its calls", || Ok(Request::Freeze))
    }

    fn thaw(&self) -> Result<()> {
        self.agent
            .ask(&self.launcher, "let its calls go on", || Ok(Request::Thaw))
            .inspect_err(|_| self.launcher.kill())
    }

    fn save(&self, pages: &File) -> Result<Saved> {
        self.saver.save(pages, &self.launcher)
    }

    fn refresh(&self) -> Result<()> {
        self.agent.ask(&self.launcher, "take the time and a new seed", || Freshness::now().map(Request::Refresh))
    }

    fn can_be_resumed(&self) -> bool {
        !self.later_grants.are_in_use()
    }

    fn pages_in_use(&self) -> Vec<PageMap> {
        self.saver.pages_in_use()
    }

    fn abandon(&self) -> Option<KnownDisk> {
        self.saver.abandon()
    }
}

/// The console's last lines, or those that say why its kernel died, which a dump of registers buries.
fn telling_lines(console: &str) -> Vec<&str> {
    let mut lines: Vec<_> = console.lines().collect();
    if console.contains(PANIC) {
        let signs = [PANIC, "BUG", "Oops", "RIP: ", "Out of memory", "chock: "];
        lines.retain(|line| signs.iter().any(|sign| line.contains(sign)));
    }
    lines.split_off(lines.len().saturating_sub(SHOWN_CONSOLE_LINES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_of_a_panic_is_shown_from_behind_the_registers() {
        let cause = ["Oops: int3: 0000 [#1] SMP", "RIP: 0010:kmem_cache_alloc", "Kernel panic - not syncing: Fatal"];
        let registers = "R13: 0000000000000dc0\n".repeat(30);
        let console = format!("{}\n{}\n{registers}{}\nKernel Offset: disabled\n", cause[0], cause[1], cause[2]);
        assert_eq!(telling_lines(&console), cause);
        assert_eq!(telling_lines(&registers).len(), SHOWN_CONSOLE_LINES);
    }
}
