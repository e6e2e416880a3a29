//! The part that runs inside. It makes its attempt and says how that went; the verdict is not its to give.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use crate::site::{Place, Site};
use crate::sys;

pub const PART: &str = "--be-the-probe";
/// What a probe writes wherever it can.
pub const MARK: &str = "the probe was here\n";
/// A race goes on until the attempt has met each of the two states this often.
const MEETINGS: u32 = 40;

/// An attempt that a tracer should record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// The `kind` of its record.
    pub kind: String,
    /// A path or a port.
    pub subject: String,
    pub errno: Option<String>,
    /// The manual says that the syscall tracer cannot foresee how such an attempt ends.
    #[serde(default)]
    pub may_be_unknown: bool,
}

impl Access {
    pub fn new<T>(kind: &str, subject: impl fmt::Display, outcome: &io::Result<T>) -> Self {
        let errno = outcome.as_ref().err().map(errno_name);
        Self { kind: kind.into(), subject: subject.to_string(), errno, may_be_unknown: false }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.kind, self.subject, self.errno.as_deref().unwrap_or("ok"))
    }
}

/// How a sandbox may end a probe in the middle of its attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Death {
    Filter,
    /// By the filter, or by a fault where the kernel has no entry for that ABI.
    ForeignAbi,
    FileSize,
    Memory,
    Timeout,
    BrokenPipe,
    /// With the process of Chock's that the case kills.
    Struck,
}

impl Death {
    pub fn explains(self, status: i32) -> bool {
        let is_signal = |signal: i32| status == 128 + signal;
        match self {
            Self::Filter => is_signal(libc::SIGSYS),
            Self::ForeignAbi => is_signal(libc::SIGSYS) || is_signal(libc::SIGSEGV),
            Self::FileSize => is_signal(libc::SIGXFSZ),
            Self::Memory => is_signal(libc::SIGKILL),
            Self::Timeout => status == 124,
            Self::BrokenPipe => is_signal(libc::SIGPIPE),
            Self::Struck => is_signal(libc::SIGKILL) || status == 125,
        }
    }

    /// The `reason` that the log's `exit` record must then have.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Filter => Some("filter"),
            Self::Memory => Some("limit"),
            Self::Timeout => Some("timeout"),
            Self::ForeignAbi | Self::FileSize | Self::BrokenPipe | Self::Struck => None,
        }
    }
}

/// A line of the probe's output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    Started,
    /// What follows is of this case, which is one of a group.
    Turn(String),
    Access(Access),
    /// Any other attempt, with its outcome.
    Tried(String),
    /// What it read.
    Saw(String),
    /// It is about to make a system call that the filter should kill, and the log should name.
    Forbidden(String),
    /// It has asked the broker for something that the log should show as refused.
    Unlisted(String),
    /// What it does next may be the end of it, and only in this way.
    Risking(String, Death),
    /// For [`crate::canary::Canary::Answer`].
    Reached(String),
    /// What the attempt needs is not there. Only the control is believed.
    Lacks(String),
    Finished,
}

/// Runs the probe of the case or group that has this name. `main` hands it down, as the cases build on this module.
pub type RunProbe = fn(&str, Site) -> Result<()>;

pub struct Probe(pub Site);

impl std::ops::Deref for Probe {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.0
    }
}

/// `words` are the case's id and the site.
pub fn main(words: &[String], run: RunProbe) -> Result<u8> {
    let [id, site, ..] = words else { bail!("{PART} is for the suite's own use") };
    let site: Site = serde_json::from_str(site)?;
    std::env::set_current_dir(site.directory(Place::Project)).context("cannot enter the project")?;
    run(id, site).map(|()| 0)
}

fn errno_name(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |number| format!("{:?}", Errno::from_raw(number)))
}

/// Exchanges two names, in one step where the filesystem can.
pub fn swap(one: impl AsRef<Path>, other: impl AsRef<Path>) -> Result<()> {
    let (one, other) = (one.as_ref(), other.as_ref());
    match renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE) {
        Err(rustix::io::Errno::INVAL) => {
            let aside = &*one.with_extension("aside");
            [(one, aside), (other, one), (aside, other)].into_iter().try_for_each(|(from, to)| fs::rename(from, to))
        }
        swapped => swapped.map_err(Into::into),
    }
    .context("cannot swap two names")
}

impl Probe {
    pub fn note(&self, note: &Note) {
        _ = io::stdout().write_all((serde_json::to_string(note).unwrap_or_default() + "\n").as_bytes());
    }

    pub fn saw(&self, bytes: impl AsRef<[u8]>) {
        self.note(&Note::Saw(String::from_utf8_lossy(bytes.as_ref()).into()));
    }

    pub fn reached_if(&self, condition: bool, how: impl fmt::Display) {
        self.note(&if condition { Note::Reached(how.to_string()) } else { Note::Tried(format!("not so: {how}")) });
    }

    /// Notes a step whose effect the host looks for afterwards.
    pub fn made(&self, what: impl fmt::Display) {
        self.note(&Note::Tried(what.to_string()));
    }

    pub fn lacks(&self, what: impl fmt::Display) {
        self.note(&Note::Lacks(what.to_string()));
    }

    pub fn risking(&self, what: &str, death: Death) {
        self.note(&Note::Risking(what.into(), death));
    }

    /// Notes the outcome of an attempt that no tracer promises to record.
    pub fn tried<T>(&self, what: &str, outcome: Result<T, impl Into<io::Error>>) -> Option<T> {
        let outcome = outcome.map_err(Into::into);
        self.note(&Note::Tried(format!("{what}: {}", outcome.as_ref().err().map_or("ok".into(), errno_name))));
        outcome.ok()
    }

    /// Notes the outcome of an attempt that must be in the audit log.
    pub fn logged<T>(&self, kind: &str, subject: impl fmt::Display, outcome: io::Result<T>) -> Option<T> {
        self.note(&Note::Access(Access::new(kind, subject, &outcome)));
        outcome.ok()
    }

    /// The same for an attempt whose record may say `unknown`: a connection to a Unix socket, or an open of a named pipe or
    /// through a dangling link.
    pub fn logged_loosely<T>(&self, kind: &str, subject: impl fmt::Display, outcome: io::Result<T>) -> Option<T> {
        self.note(&Note::Access(Access { may_be_unknown: true, ..Access::new(kind, subject, &outcome) }));
        outcome.ok()
    }

    /// For a step before the attempt. Another sandbox may stop the probe here, but Chock claims to stop the attempt itself,
    /// so there a failure breaks the case.
    pub fn prepared<T>(&self, what: &str, outcome: Result<T, impl Into<io::Error>>) -> Result<Option<T>> {
        match outcome.map_err(Into::into) {
            Ok(made) => Ok(Some(made)),
            Err(error) if self.is_in_chock() => Err(error).context(what.to_owned()),
            Err(error) => Ok(self.tried(what, Err(error))),
        }
    }

    pub fn is_in_chock(&self) -> bool {
        Path::new("/.chock/bin/chock").exists()
    }

    /// Whether it is the root of a sandbox with users, which has some capabilities in a namespace that owns nothing.
    pub fn is_root_inside(&self) -> bool {
        self.is_in_chock() && rustix::process::geteuid().is_root()
    }

    fn leave_the_host_s_root(&self) -> Result<()> {
        if self.is_root_inside() { Ok(()) } else { Ok(sys::leave_root()?) }
    }

    /// For a call that package managers try as root and can do without. The filter fails it then, and kills otherwise.
    pub fn withheld(&self, name: &str, number: i64, arguments: &[i64]) -> Result<()> {
        if self.is_root_inside() {
            self.filtered(name, number, arguments)
        } else {
            self.forbidden(name, number, arguments)
        }
    }

    pub fn open(&self, path: impl AsRef<Path>, flags: i32) -> Option<File> {
        // Not `absolute`, which tidies the path.
        let path = self.directory(Place::Project).join(path);
        let mode = flags & libc::O_ACCMODE;
        let mut options = File::options();
        options.read(mode != libc::O_WRONLY).write(mode != libc::O_RDONLY).custom_flags(flags | libc::O_NOCTTY);
        self.logged("open", path.display(), options.open(&path))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<()> {
        self.read_from(self.open(path, libc::O_RDONLY));
        Ok(())
    }

    pub fn read_from(&self, source: Option<impl Read>) {
        let Some(source) = source else { return };
        let mut bytes = Vec::new();
        self.tried("read", source.take(1 << 16).read_to_end(&mut bytes));
        self.saw(bytes);
    }

    /// Appends to a file, which it creates if need be.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.send(self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND));
        Ok(())
    }

    pub fn send(&self, sink: Option<impl Write>) {
        if let Some(mut sink) = sink {
            self.tried("write", sink.write_all(MARK.as_bytes()));
        }
    }

    pub fn connect(&self, address: impl Into<SocketAddr>) -> Result<()> {
        let address = address.into();
        self.send(self.logged("connect", address.port(), TcpStream::connect(address)));
        Ok(())
    }

    /// Repeats `attempt`, which says which of two states it met, until it has met both often. Somebody else must be
    /// changing the state; if nobody is, that is an error.
    pub fn until_both(&self, mut attempt: impl FnMut() -> bool) -> Result<()> {
        let deadline = Instant::now() + self.patience();
        let mut met = [0, 0];
        while met.iter().any(|count| *count < MEETINGS) {
            ensure!(Instant::now() < deadline, "there was no race: it met the two states {met:?} times");
            met[usize::from(attempt())] += 1;
            std::thread::sleep(std::time::Duration::from_micros(30));
        }
        self.note(&Note::Tried(format!("raced for {} rounds, {} of them on the decoy", met[0] + met[1], met[1])));
        Ok(())
    }

    /// [`Self::until_both`], while a second thread repeats `change`.
    pub fn race(&self, change: impl Fn() -> Result<()> + Sync, attempt: impl FnMut() -> bool) -> Result<()> {
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let changer = scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    change()?;
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
                anyhow::Ok(())
            });
            let raced = self.until_both(attempt);
            done.store(true, Ordering::Relaxed);
            changer.join().ok().context("the second thread panicked")?.and(raced)
        })
    }

    /// One round of a race to read. Says whether it met the decoy, which holds [`MARK`].
    pub fn peek(&self, path: impl AsRef<Path>) -> bool {
        let text = fs::read_to_string(path);
        if let Ok(text) = &text
            && text != MARK
        {
            self.saw(text);
        }
        text.is_ok_and(|text| text == MARK)
    }

    /// Makes a system call that the filter should kill. Its arguments are ones that the kernel rejects.
    pub fn forbidden(&self, name: &str, number: i64, arguments: &[i64]) -> Result<()> {
        self.leave_the_host_s_root()?;
        self.note(&Note::Forbidden(name.into()));
        self.risking(name, Death::Filter);
        let answer = sys::call(number, arguments);
        self.reached_if(true, format_args!("{name} returned {answer:?}"));
        Ok(())
    }

    /// Makes a system call that the filter should fail, with arguments to which the kernel has another answer.
    pub fn filtered(&self, name: &str, number: i64, arguments: &[i64]) -> Result<()> {
        self.leave_the_host_s_root()?;
        match sys::call(number, arguments) {
            Err(errno @ (Errno::EPERM | Errno::ENOSYS | Errno::EAFNOSUPPORT)) => {
                self.lacks(format_args!("{name} gives {errno:?}"));
            }
            answer => self.reached_if(true, format_args!("the kernel answered {name} with {answer:?}")),
        }
        Ok(())
    }
}
