//! What every sandbox has: the system's programs, a curated /etc, a minimal /dev, /proc and somewhere to write.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chock_confine::call::HOSTNAME;
use chock_policy::Origin;
use chock_policy::plan::{Class, Content, Ids, Node};
use chock_policy::user::Account;

use crate::error::Result;
use crate::policy::Policy;
use crate::root::{Root, source};

pub const DIRECTORIES: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// The parts of /etc that no package has ready-made, or that every host needs. [`super::etc`] adds the rest. None holds a credential, or names the host or its users.
#[rustfmt::skip]
const ETC: &[&str] = &[
    // Finding programs and libraries.
    "alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-x86_64.path", "ld-musl-aarch64.path",
    // Public certificates, and how to check them.
    "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "pki/tls/certs", "pki/tls/cert.pem",
    "pki/tls/openssl.cnf", "pki/ca-trust/extracted", "crypto-policies",
    // Tables and conventions.
    "localtime", "os-release", "debian_version", "protocols", "services", "mime.types", "terminfo", "inputrc", "fonts",
];
/// Language runtimes keep parts of themselves in /etc, under their version.
const ETC_RUNTIMES: &[&str] = &["java", "python3"];

/// What runtimes read of /sys to size their pools and heaps. The rest names the host's hardware and its networks.
const SYS: &[&str] = &["/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage"];
const MASKED_IN_SYS: &str = "/sys/devices/system/cpu/vulnerabilities";

/// Files up to this size are copied into the root, which is cheaper than a mount.
const COPIED_BYTES: u64 = 16 * 1024;

const DEVICES: &[(&str, (u32, u32))] =
    &[("null", (1, 3)), ("zero", (1, 5)), ("full", (1, 7)), ("random", (1, 8)), ("urandom", (1, 9)), ("tty", (5, 0))];

const LINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

const NAME: &str = "chock";
/// Its ids where the sandbox has all users.
const ORDINARY: Ids = Ids { uid: 1000, gid: 1000 };
const NOBODY: Ids = Ids { uid: 65_534, gid: 65_534 };

/// The user that calls run as.
#[derive(Debug)]
pub struct User {
    pub name: String,
    /// Without an image it is the host's path, so that toolchains beneath it are where they expect to be. It starts empty.
    pub home: PathBuf,
    ids: Ids,
    /// Set where the sandbox has other users too.
    pub account: Option<Account>,
}

impl User {
    /// `ids` are those of the only user.
    pub fn new(policy: &Policy, ids: Ids) -> Result<Self> {
        if policy.settings.image().is_some() {
            // A policy that is only explained does not have its image at hand.
            let account = policy.image.as_ref().map_or_else(Account::root, |image| image.account.clone());
            return Ok(Self {
                name: account.name.clone(),
                home: account.home.clone().into(),
                ids: account.ids,
                account: Some(account),
            });
        }
        let is_usable = |home: &&Path| {
            let is_system = DIRECTORIES.iter().chain(&["/dev", "/proc", "/etc"]).any(|system| home.starts_with(system));
            home.parent().is_some() && !is_system && home.to_str().is_some_and(|text| !text.contains([':', '\n']))
        };
        let home = policy.home.user.as_deref().filter(is_usable).unwrap_or(Path::new("/home/chock")).into();
        let only = Self { name: NAME.into(), home, ids, account: None };
        let Some((user, origin)) = policy.settings.user() else { return Ok(only) };
        let [passwd, group] = Self { ids: ORDINARY, home: "/".into(), name: NAME.into(), account: None }.tables();
        let account = user.resolve(&passwd, &group).map_err(|bad| bad.at(origin))?;
        Ok(Self { name: account.name.clone(), ids: account.ids, account: Some(account), ..only })
    }

    /// `/etc/passwd` and `/etc/group` where there is no image.
    fn tables(&self) -> [String; 2] {
        let usual =
            [("root", "root", Ids::ROOT), (NAME, NAME, if self.account.is_some() { ORDINARY } else { self.ids })];
        let mut all = Vec::from_iter(usual.into_iter().chain([("nobody", "nogroup", NOBODY)]));
        if all.iter().all(|(_, _, ids)| ids.uid != self.ids.uid) {
            all.push((&self.name, &self.name, self.ids));
        }
        let user = |(name, _, Ids { uid, gid }): &(&str, &str, Ids)| {
            let home = if *name == self.name { self.home.as_path() } else { Path::new("/nonexistent") };
            format!("{name}:x:{uid}:{gid}::{}:/bin/sh\n", home.display())
        };
        [
            all.iter().map(user).collect(),
            all.iter().map(|(_, group, ids)| format!("{group}:x:{}:\n", ids.gid)).collect(),
        ]
    }
}

/// The host's `path`, as a link where it leads into the system's programs, and by its content otherwise.
fn mirror(path: &Path) -> Option<Content> {
    let mut metadata = path.symlink_metadata().ok()?;
    let real =
        if metadata.is_symlink() || path.components().count() > 3 { path.canonicalize().ok()? } else { path.into() };
    if metadata.is_symlink() {
        if real.starts_with("/usr") {
            return Some(Content::Link(real));
        }
        metadata = real.metadata().ok()?;
    }
    // This runs as the user, who may be root. Only what everybody may read is copied.
    if metadata.is_file() && metadata.len() <= COPIED_BYTES {
        let is_public = metadata.mode() & 0o004 != 0;
        return if is_public { fs::read(&real).ok().map(Content::File) } else { None };
    }
    (metadata.is_file() || metadata.is_dir()).then(|| Content::ReadOnly(source(real, Class::System)))
}

/// The host's programs and settings, and somewhere to write.
pub fn add_host(root: &mut Root, user: &User) {
    let origin = Origin::named("system");
    let runtimes = fs::read_dir("/etc").into_iter().flatten().flatten().filter(|entry| {
        entry.file_name().to_str().is_some_and(|name| ETC_RUNTIMES.iter().any(|runtime| name.starts_with(runtime)))
    });
    let etc = ETC.iter().map(|name| Path::new("/etc").join(name)).chain(runtimes.map(|entry| entry.path()));
    for path in DIRECTORIES.iter().map(PathBuf::from).chain(etc) {
        if let Some(content) = mirror(&path) {
            root.put(path, content, &origin);
        }
    }
    let [passwd, group] = user.tables();
    let services = "passwd: files\ngroup: files\nhosts: files dns\n".into();
    for (file, text) in [("/etc/passwd", passwd), ("/etc/group", group), ("/etc/nsswitch.conf", services)] {
        root.put(file, Content::File(text.into()), &origin);
    }
    root.put("/etc/mtab", Content::Link("/proc/self/mounts".into()), &origin);
    root.put(&user.home, Content::Scratch { mode: 0o700 }, &origin);
    add_temporary_directories(root, &origin);
}

fn add_temporary_directories(root: &mut Root, origin: &Origin) {
    for shared in ["/tmp", "/var/tmp"] {
        root.put(shared, Content::Scratch { mode: 0o1777 }, origin);
    }
}

/// The nodes that are the same on every usual host. Those in /etc have to wait for the mirror beneath them.
pub fn likely() -> Vec<Node> {
    let (mut root, origin) = (Root::default(), Origin::named("system"));
    add(&mut root);
    add_temporary_directories(&mut root, &origin);
    root.put("/usr", Content::ReadOnly(source("/usr", Class::System)), &origin);
    root.retain(|target, _| !target.starts_with("/etc"));
    root.nodes()
}

/// What an image gets too.
pub fn add(root: &mut Root) {
    let origin = Origin::named("system");
    root.put("/etc/hostname", Content::File(format!("{HOSTNAME}\n").into()), &origin);
    root.put("/etc/hosts", Content::File(format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n").into()), &origin);
    for (name, number) in DEVICES {
        let path = Path::new("/dev").join(name);
        root.put(path.clone(), Content::Device { source: path, number: Some(*number) }, &origin);
    }
    for (link, text) in LINKS {
        root.put(link, Content::Link(text.into()), &origin);
    }
    root.put("/dev/pts", Content::Terminals, &origin);
    root.put("/proc", Content::Proc, &origin);
    for part in SYS {
        root.put(part, Content::Sysfs, &origin);
    }
    root.put(MASKED_IN_SYS, Content::Mask, &origin);
    root.put("/dev/shm", Content::Scratch { mode: 0o1777 }, &origin);
}
