//! Bringing the sandbox's commits into the host's repository.
//!
//! Git never sees the sandbox's repository. Object files alone are copied into a new bare one, whose configuration
//! and refs Chock writes. The host then fetches from that, which hashes and checks every object that it takes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::ObjectFormat;
use super::config::Config;
use crate::error::Context;
use crate::set::{ChangeSet, Seen};
use crate::stream::Entry;
use crate::{Error, RelativePath, Result, escape, tree};

const MAX_REF_FILE_BYTES: u64 = 64 << 20;
const MAX_BRANCHES: usize = 1000;
const BRANCHES: &str = "refs/chock-branches";
/// Where the commit of a ref goes whose name is in the way of a new one.
const DISPLACED: &str = "refs/chock-displaced";

/// Where the sandbox left `HEAD` and the branches of one repository, where that differs from the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commits {
    /// The repository's directory, in its tree.
    pub(crate) directory: RelativePath,
    /// The same, as the host spells it.
    pub repository: PathBuf,
    /// Object ids, by the host's ref that is to hold them.
    pub refs: BTreeMap<String, String>,
    /// Why the refs could not be read.
    pub problem: Option<&'static str>,
}

/// One repository, as the sandbox sees it if there is a `set`, and else as the host does.
struct Refs<'a> {
    set: Option<&'a ChangeSet>,
    root: BorrowedFd<'a>,
    directory: &'a RelativePath,
    packed: BTreeMap<String, String>,
}

impl<'a> Refs<'a> {
    fn new(set: Option<&'a ChangeSet>, root: BorrowedFd<'a>, directory: &'a RelativePath) -> Self {
        let mut refs = Self { set, root, directory, packed: BTreeMap::new() };
        let packed = directory.join("packed-refs").ok().and_then(|path| refs.read(&path)).unwrap_or_default();
        let pairs = packed.lines().filter_map(|line| line.split_once(' '));
        refs.packed = pairs.filter(|(id, _)| is_object_id(id)).map(|(id, name)| (name.into(), id.into())).collect();
        refs
    }

    fn read(&self, path: &RelativePath) -> Option<String> {
        let mut content = Vec::new();
        match self.set.map(|set| (set, set.seen_at(path))) {
            Some((set, Seen::Own(_))) => drop(set.content(path).take(MAX_REF_FILE_BYTES).read_to_end(&mut content)),
            Some((_, Seen::Nothing)) => return None,
            _ => content = tree::read(self.root, path.as_bytes(), MAX_REF_FILE_BYTES).ok()?,
        }
        Some(String::from_utf8_lossy(&content).trim_end().to_owned())
    }

    fn resolve(&self, name: &str) -> Option<String> {
        self.read(&self.directory.join(name).ok()?)
            .or_else(|| self.packed.get(name).cloned())
            .filter(|id| is_object_id(id))
    }

    /// The commit that `file` points to, and the ref that it goes through.
    fn head(&self, file: &RelativePath) -> Option<(String, Option<String>)> {
        let head = self.read(file)?;
        match head.strip_prefix("ref: ") {
            Some(name) => Some((self.resolve(name)?, Some(name.to_owned()))),
            None => is_object_id(&head).then_some((head, None)),
        }
    }
}

fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `text` as part of a ref's name: what git would refuse or a terminal act on becomes `%XX`.
fn ref_name(text: &str) -> String {
    let encode = |name: &str| -> String {
        let has_plain_dots =
            !(name.starts_with('.') || name.ends_with('.') || name.ends_with(".lock") || name.contains(".."));
        let is_plain =
            |byte: u8| byte.is_ascii_alphanumeric() || b"-_+".contains(&byte) || byte == b'.' && has_plain_dots;
        name.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
    };
    text.split('/').filter(|name| !name.is_empty()).map(encode).collect::<Vec<_>>().join("/")
}

impl Commits {
    pub(crate) fn find(
        set: &ChangeSet,
        (root, root_path): (BorrowedFd, &Path),
        directory: &RelativePath,
        head_file: &RelativePath,
        sandbox: &str,
    ) -> Result<Self> {
        let (inside, outside) = (Refs::new(Some(set), root, directory), Refs::new(None, root, directory));
        let heads = directory.join("refs/heads")?;
        let loose = set.beneath(&heads).filter_map(|(path, _)| str::from_utf8(path.beneath(directory)?).ok());
        let was_repacked = set.get(&directory.join("packed-refs")?).is_some();
        let packed = inside.packed.keys().map(String::as_str).filter(|_| was_repacked);
        let mut moved: BTreeMap<&str, String> = (loose.chain(packed).filter(|name| name.starts_with("refs/heads/")))
            .filter_map(|name| Some((name, inside.resolve(name)?)))
            .filter(|(name, id)| outside.resolve(name).as_ref() != Some(id))
            .collect();
        let mut refs = BTreeMap::new();
        if let Some((id, branch)) = inside.head(head_file) {
            let has_moved = branch.is_some_and(|branch| moved.remove(branch.as_str()).is_some());
            if has_moved || set.get(head_file).is_some() && outside.head(head_file).is_none_or(|(own, _)| own != id) {
                refs.insert(format!("refs/chock/{}", ref_name(sandbox)), id);
            }
        }
        let problem = if set.get(&directory.join("reftable/tables.list")?).is_some() {
            Some("its refs are in the reftable format; run `git bundle create` in the sandbox and apply that file")
        } else {
            (moved.len() > MAX_BRANCHES).then_some("too many branches changed; delete some in the sandbox")
        };
        for (name, id) in moved.into_iter().filter(|_| problem.is_none()) {
            let branch = ref_name(name.strip_prefix("refs/heads/").unwrap_or(name));
            refs.insert(format!("{BRANCHES}/{}/{branch}", ref_name(sandbox)), id);
        }
        let repository = root_path.join(directory.as_path()).components().collect();
        Ok(Self { directory: directory.clone(), repository, refs, problem })
    }

    /// Whether git could not have the ref `name` beside these, as it cannot have both `a` and `a/b`.
    pub(crate) fn displaces(&self, name: &str) -> bool {
        let beneath = format!("{name}/");
        self.refs.range(beneath.clone()..).next().is_some_and(|(own, _)| own.starts_with(&beneath))
            || name
                .match_indices('/')
                .any(|(end, _)| name.get(..end).is_some_and(|above| self.refs.contains_key(above)))
    }

    /// `quarantine` is a path of Chock's own, which is replaced and then removed.
    pub(crate) fn import(&self, set: &ChangeSet, quarantine: &Path) -> Result<()> {
        if let Some(problem) = self.problem {
            return Err(self.failure(problem));
        }
        // Root must not obey another user's configuration, nor leave files of its own in that user's repository.
        let owner = fs::metadata(&self.repository).during("inspect", self.repository.display())?;
        let stand_in = (rustix::process::geteuid().is_root() && owner.uid() != 0).then(|| (owner.uid(), owner.gid()));
        let reachable = std::env::temp_dir().join(format!("chock-{}", crate::random_name()?));
        let quarantine = if stand_in.is_some() { &reachable } else { quarantine };
        let remove = || tree::if_present(fs::remove_dir_all(quarantine)).during("remove", quarantine.display());
        remove()?;
        fs::DirBuilder::new().mode(0o700).create(quarantine).during("create", quarantine.display())?;
        let outcome = self.fill(set, quarantine).and_then(|()| self.fetch(quarantine, stand_in));
        remove().and(outcome)
    }

    fn fill(&self, set: &ChangeSet, quarantine: &Path) -> Result<()> {
        let write = |name: &Path, content: &mut dyn Read| {
            let path = quarantine.join(name);
            fs::create_dir_all(path.parent().unwrap_or(quarantine))
                .and_then(|()| io::copy(content, &mut fs::File::create(&path)?))
                .during("write", path.display())
        };
        let host_file = |name| super::read_host_file(&self.repository.join(name));
        let config = match ObjectFormat::of(&Config::new(&host_file("config").unwrap_or_default())) {
            ObjectFormat::Sha1 => "[core]\nbare = true\n",
            ObjectFormat::Sha256 => {
                "[core]\nbare = true\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
            }
        };
        let alternate = escape::name(self.repository.join("objects").as_os_str().as_bytes());
        write("config".as_ref(), &mut config.as_bytes())?;
        write("HEAD".as_ref(), &mut &b"ref: refs/heads/none\n"[..])?;
        write("objects/info/alternates".as_ref(), &mut format!("{alternate}\n").as_bytes())?;
        if let Some(shallow) = host_file("shallow") {
            write("shallow".as_ref(), &mut shallow.as_slice())?;
        }
        for (number, id) in self.refs.values().enumerate() {
            write(format!("refs/heads/{number}").as_ref(), &mut format!("{id}\n").as_bytes())?;
        }
        let objects = self.directory.join("objects")?;
        let files = set.beneath(&objects).filter(|(_, entry)| matches!(entry, Entry::File { .. }));
        for (number, (path, _)) in files.enumerate() {
            let name = path.beneath(&objects).and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
            match name.split_once('/') {
                Some((first, rest)) if first.len() == 2 && is_object_id(&format!("{first}{rest}")) => {
                    write(&Path::new("objects").join(name), &mut set.content(path))?;
                }
                // The sandbox's index of a pack is not believed: git works out its own.
                Some(("pack", pack)) if pack.ends_with(".pack") => {
                    let name = PathBuf::from(format!("objects/pack/pack-{number}.pack"));
                    write(&name, &mut set.content(path))?;
                    self.run(git(quarantine).arg("index-pack").arg(quarantine.join(name)))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn fetch(&self, quarantine: &Path, stand_in: Option<(u32, u32)>) -> Result<()> {
        if let Some((user, group)) = stand_in {
            give_away(quarantine, user, group).during("hand over", quarantine.display())?;
        }
        let host = || {
            let mut command = git(&self.repository);
            if let Some((user, group)) = stand_in {
                command.uid(user).gid(group).env("GIT_CONFIG_GLOBAL", "/dev/null");
            }
            for setting in
                ["fetch.fsckObjects=true", "protocol.file.allow=always", "gc.auto=0", "maintenance.auto=false"]
            {
                command.args(["-c", setting]);
            }
            command
        };
        let fetch = |specs: Vec<String>| {
            let flags = ["--quiet", "--atomic", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"];
            self.run(host().arg("fetch").args(flags).arg("--").arg(quarantine).args(specs)).map(drop)
        };
        let listed = self.run(host().args(["for-each-ref", "--format=%(refname) %(objectname)", BRANCHES]))?;
        let displaced: Vec<_> =
            listed.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| self.displaces(name)).collect();
        if !displaced.is_empty() {
            // The objects alone, so that no ref makes way for commits that are then refused.
            fetch((0..self.refs.len()).map(|number| format!("refs/heads/{number}")).collect())?;
        }
        for (name, id) in displaced {
            let sandbox = name.split('/').nth(2).unwrap_or_default();
            self.run(host().args(["update-ref", "--no-deref", &format!("{DISPLACED}/{sandbox}/{id}"), id]))?;
            self.run(host().args(["update-ref", "--no-deref", "-d", name, id]))?;
        }
        fetch(self.refs.keys().enumerate().map(|(number, name)| format!("+refs/heads/{number}:{name}")).collect())
    }

    /// Returns what git printed.
    fn run(&self, command: &mut Command) -> Result<String> {
        let output = command.output().map_err(|error| self.failure(&format!("cannot run git: {error}")))?;
        let complaint: Vec<_> =
            output.stderr.trim_ascii().split(|&byte| byte == b'\n').take(4).map(escape::line).collect();
        if output.status.success() {
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        } else {
            Err(self.failure(&complaint.join("; ")))
        }
    }

    fn failure(&self, problem: &str) -> Error {
        Error::Commits { repository: escape::name(self.repository.as_os_str().as_bytes()), problem: problem.to_owned() }
    }
}

/// The top goes last, so the new owner cannot get in before it is done.
fn give_away(path: &Path, user: u32, group: u32) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_away(&entry?.path(), user, group))?;
    }
    std::os::unix::fs::lchown(path, Some(user), Some(group))
}

/// Git on exactly this repository, with no hook, and none of the variables that an outer git may have left.
fn git(repository: &Path) -> Command {
    let mut command = Command::new("git");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"GIT_")) {
        if name != OsStr::new("GIT_EXEC_PATH") {
            command.env_remove(name);
        }
    }
    command.env("GIT_DIR", repository).env("GIT_NO_LAZY_FETCH", "1").current_dir("/").stdin(Stdio::null());
    command.args(["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]);
    command
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_branch_name_becomes_a_valid_ref() {
        assert_eq!(super::ref_name("fix/v1.2"), "fix/v1.2");
        assert_eq!(super::ref_name("../a:b\x1b//x.lock"), "%2E%2E/a%3Ab%1B/x%2Elock");
    }
}
