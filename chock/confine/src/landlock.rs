//! Landlock: the kernel checks every path again, whatever the mounts show.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use chock_policy::plan::{Class, Content, LandlockReport, Node};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

use crate::{During, Error, Layer, Result, sys};

/// The first version that can refuse truncation: Linux 6.2.
pub const MINIMUM_ABI: u32 = 3;
const FIRST_ABI_WITH_SCOPES: u32 = 6;
/// The newest version whose rights Chock knows.
const NEWEST_KNOWN_ABI: ABI = ABI::V10;

/// The Landlock version of a kernel that is new enough.
#[derive(Clone, Copy, Debug)]
pub struct Version(u32);

impl Version {
    pub fn of_this_kernel() -> Result<Self> {
        let abi = sys::landlock_abi().during(Layer::Landlock, "use Landlock").map_err(|error| {
            let errno = error.errno();
            error.remedy(match errno {
                Some(libc::EOPNOTSUPP) => "add `landlock` to the `lsm=` list on the kernel's command line",
                Some(libc::ENOSYS) => "use a kernel built with CONFIG_SECURITY_LANDLOCK, Linux 6.2 or later",
                _ => "a container's system call filter must allow the three landlock calls",
            })
        })?;
        // RHEL 9.7 reports this version with only one of its two scopes. Chock then uses, and claims, the version before.
        if abi == FIRST_ABI_WITH_SCOPES && !sys::landlock_scopes_signals().during(Layer::Landlock, "use Landlock")? {
            return Self::new(abi - 1);
        }
        Self::new(abi)
    }

    fn new(abi: u32) -> Result<Self> {
        if abi < MINIMUM_ABI {
            let cause = format!("this kernel has ABI {abi}, which lacks the right to refuse truncation");
            return Err(Error::new(Layer::Landlock, "use Landlock", cause)
                .remedy(format!("Chock needs ABI {MINIMUM_ABI}: use Linux 6.2 or later")));
        }
        Ok(Self(abi))
    }

    pub fn number(self) -> u32 {
        self.0
    }

    fn abi(self) -> ABI {
        ABI::from(i32::try_from(self.0).unwrap_or(i32::MAX)).min(NEWEST_KNOWN_ABI)
    }

    /// Whether Landlock can refuse a connection to a Unix socket by its path.
    pub fn guards_sockets(self) -> bool {
        AccessFs::from_all(self.abi()).contains(AccessFs::ResolveUnix)
    }
}

/// What a process may do beneath each path. Everything else that the kernel's Landlock can refuse is refused.
#[derive(Clone, Debug)]
pub struct Rules {
    version: Version,
    paths: Vec<(PathBuf, BitFlags<AccessFs>)>,
    /// A call's loopback must work on any port, so its network namespace is its boundary.
    refuse_network: bool,
    /// Whether signals and abstract sockets stop at the edge of the domain.
    pub(crate) has_scopes: bool,
}

/// Rules that the kernel has been given, each tied to the file that was at its path.
#[derive(Debug)]
pub struct Loaded(RulesetCreated);

/// What a rule allows an open to do, for the tracers.
#[derive(Clone, Copy, Debug)]
pub struct Grant<'a> {
    pub path: &'a Path,
    pub read: bool,
    pub write: bool,
    pub execute: bool,
    pub list: bool,
}

fn read() -> BitFlags<AccessFs> {
    AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::Execute
}

fn write() -> BitFlags<AccessFs> {
    AccessFs::from_all(NEWEST_KNOWN_ABI)
        & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix)
}

fn device() -> BitFlags<AccessFs> {
    AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev
}

impl Rules {
    /// The rules of a call in a root built from `nodes`.
    pub fn for_call(version: Version, nodes: &[Node], debug: bool) -> Self {
        // A right passes down to every mount beneath, so only a tree with no grant in it may hold reachable sockets.
        let above_grants: HashSet<&Path> = nodes
            .iter()
            .filter(|node| matches!(&node.content, Content::ReadOnly(s) | Content::Writable(s) if s.class == Class::Granted))
            .flat_map(|node| node.target.ancestors())
            .collect();
        let mut rules = Self {
            version,
            paths: vec![("/".into(), AccessFs::ReadDir.into())],
            refuse_network: false,
            has_scopes: true,
        };
        for Node { target, content } in nodes {
            let rights = match content {
                Content::File(_) => {
                    rules.paths.extend(target.parent().map(|directory| (directory.into(), read())));
                    continue;
                }
                Content::ReadOnly(_) | Content::Base(_) | Content::Sysfs => read(),
                _ if content.is_own_and_writable() && !above_grants.contains(target.as_path()) => {
                    write() | AccessFs::ResolveUnix
                }
                // A real copy of the project.
                Content::Writable(source)
                    if source.class == Class::System && !above_grants.contains(target.as_path()) =>
                {
                    write() | AccessFs::ResolveUnix
                }
                Content::Image { .. }
                | Content::Fixed { .. }
                | Content::Overlay { .. }
                | Content::Scratch { .. }
                | Content::Home(_)
                | Content::Writable(_) => write(),
                Content::Device { .. } | Content::Terminals => device(),
                // A debugger writes to /proc/PID/mem.
                Content::Proc if debug => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate,
                Content::Proc => AccessFs::ReadFile.into(),
                Content::Frame | Content::Link(_) | Content::Mask | Content::Reserve(_) => continue,
            };
            rules.paths.push((target.clone(), rights));
        }
        rules.without_repeats()
    }

    pub(crate) fn for_other_nodes(&self, nodes: &[Node], debug: bool) -> Self {
        Self { has_scopes: self.has_scopes, ..Self::for_call(self.version, nodes, debug) }
    }

    fn scopes(&self) -> BitFlags<Scope> {
        if self.has_scopes { Scope::from_all(self.version.abi()) } else { BitFlags::EMPTY }
    }

    /// The rules of the monitor, whose root holds only the shares in `nodes`. It runs nothing and has no network.
    pub fn for_monitor(version: Version, nodes: &[Node], later_grants: Option<&Path>) -> Self {
        let writable = nodes.iter().filter(|node| matches!(node.content, Content::Writable(_)));
        let mut paths = vec![("/".into(), read() & !AccessFs::Execute)];
        let writable = writable.map(|node| node.target.as_path()).chain(later_grants);
        paths.extend(writable.map(|path| (path.into(), write() & !AccessFs::Execute)));
        Self { version, paths, refuse_network: true, has_scopes: true }.without_repeats()
    }

    /// The rules of the relay, which needs its namespace's network and no file.
    pub fn for_relay(version: Version) -> Self {
        Self { version, paths: Vec::new(), refuse_network: false, has_scopes: true }
    }

    /// The rules of the process that unpacks an image into its own root. It makes no device and runs nothing.
    pub fn for_unpacking(version: Version) -> Self {
        Self {
            version,
            paths: vec![("/".into(), write() & !AccessFs::Execute)],
            refuse_network: true,
            has_scopes: true,
        }
    }

    /// Drops each rule that one above it covers. That also drops every path that a call could have moved.
    fn without_repeats(mut self) -> Self {
        let mut all: BTreeMap<PathBuf, BitFlags<AccessFs>> = BTreeMap::new();
        for (path, rights) in self.paths {
            *all.entry(path).or_default() |= rights;
        }
        self.paths = all.clone().into_iter().collect();
        self.paths.retain(|(path, rights)| {
            let inherited =
                path.ancestors().skip(1).filter_map(|above| all.get(above)).fold(BitFlags::EMPTY, |a, b| a | *b);
            !inherited.contains(*rights)
        });
        self
    }

    pub fn grants(&self) -> impl Iterator<Item = Grant<'_>> {
        self.paths.iter().map(|(path, rights)| Grant {
            path,
            read: rights.contains(AccessFs::ReadFile),
            write: rights.contains(AccessFs::WriteFile),
            execute: rights.contains(AccessFs::Execute),
            list: rights.contains(AccessFs::ReadDir),
        })
    }

    pub fn report(&self) -> LandlockReport {
        let abi = self.version.abi();
        LandlockReport {
            abi: self.version.0,
            rights: AccessFs::from_all(abi).iter().map(|right| format!("{right:?}")).collect(),
            scopes: self.scopes().iter().map(|scope| format!("{scope:?}")).collect(),
        }
    }

    /// Restricts this thread, and every thread and process that it starts from now on.
    pub fn enforce(&self) -> Result<()> {
        self.load()?.enforce()
    }

    pub fn load(&self) -> Result<Loaded> {
        self.try_load().map_err(io::Error::other).during(Layer::Landlock, "enforce Landlock")
    }

    fn try_load(&self) -> std::result::Result<Loaded, Box<dyn std::error::Error + Send + Sync>> {
        let abi = self.version.abi();
        let handled = AccessFs::from_all(abi);
        let mut ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(handled)?;
        if !self.scopes().is_empty() {
            ruleset = ruleset.scope(self.scopes())?;
        }
        if self.refuse_network && !AccessNet::from_all(abi).is_empty() {
            ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
        }
        let mut ruleset = ruleset.create()?;
        for (path, rights) in &self.paths {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let object = match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
                // An earlier call moved a directory above it. A rule only grants, so going without one is safe.
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::LOOP | rustix::io::Errno::NOTDIR) => continue,
                opened => opened.map_err(|errno| format!("{}: {errno}", path.display()))?,
            };
            let is_directory = FileType::from_raw_mode(rustix::fs::fstat(&object)?.st_mode).is_dir();
            let possible = if is_directory { handled } else { AccessFs::from_file(abi) };
            ruleset = ruleset.add_rule(PathBeneath::new(object, *rights & possible))?;
        }
        Ok(Loaded(ruleset))
    }
}

impl Loaded {
    /// As [`Rules::enforce`]. It also closes the descriptor, through which rules could be added for later calls.
    pub fn enforce(self) -> Result<()> {
        match self.0.restrict_self().map(|status| status.ruleset) {
            Ok(RulesetStatus::FullyEnforced) => Ok(()),
            Ok(status) => Err(io::Error::other(format!("the kernel's answer was {status:?}"))),
            Err(error) => Err(io::Error::other(error)),
        }
        .during(Layer::Landlock, "enforce Landlock")
    }
}

#[cfg(test)]
mod tests {
    use chock_policy::plan::Source;

    use super::*;

    #[test]
    fn an_old_abi_is_refused_by_the_right_that_it_lacks() {
        let message = Version::new(2).unwrap_err().to_string();
        assert!(message.contains("truncation") && message.contains("Linux 6.2"), "{message}");
    }

    #[test]
    fn no_socket_right_passes_down_to_a_grant() {
        let scratch = |target: &str| Node { target: target.into(), content: Content::Scratch { mode: 0o700 } };
        let source = Source { path: "/home/ada/notes".into(), class: Class::Granted };
        let nodes = [
            scratch("/home/ada"),
            Node { target: source.path.clone(), content: Content::ReadOnly(source) },
            scratch("/tmp"),
        ];
        let rules = Rules::for_call(Version(9), &nodes, false);
        let with_sockets = rules.paths.iter().filter(|(_, rights)| rights.contains(AccessFs::ResolveUnix));
        assert_eq!(with_sockets.map(|(path, _)| path).collect::<Vec<_>>(), [Path::new("/tmp")]);
    }
}
