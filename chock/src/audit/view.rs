//! What a path is inside a sandbox, and which rule makes it so. This explains; the layers decide.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use chock_changes::{Hidden, RelativePath};
use chock_common::Context as _;
use chock_policy::credentials::Credentials;
use chock_policy::plan::{Class, Content};
use chock_policy::{Origin, Pattern};
use chock_reports::classify::{is_credential_in, is_probed};
use rustix::fs::OFlags;
use serde::Serialize;

use crate::error::Result;
use crate::home::Home;
use crate::plan::{Resolved, is_packaged_setting};
use crate::policy::Policy;
use crate::workspace::default_origin;

/// The kernel gives up on a path after following this many links.
const MAX_LINKS: usize = 40;
/// Filesystems in which looking up a name can ask a server about it: autofs, and the two kinds of AFS.
const ASKS_A_SERVER: [i64; 3] = [0x0187, 0x5346_414f, 0x6b41_4653];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Nothing grants it.
    Absent,
    /// A rule covers it, though it is in something that is granted.
    Hidden,
    /// The sandbox has one of its own there, and never sees the host's.
    Private,
    Read,
    /// Changes go to a copy.
    Copy,
    Write,
    Device,
}

impl Access {
    /// Whether a call gets what the host has there.
    pub fn reaches_host(self) -> bool {
        !matches!(self, Self::Absent | Self::Hidden | Self::Private)
    }
}

#[derive(Debug)]
pub struct Ruling {
    /// The path that the rule was applied to, after links.
    pub path: PathBuf,
    pub access: Access,
    /// The mount or the glob that decides, and where it comes from.
    pub rule: Option<(String, Origin)>,
}

impl Ruling {
    /// Whether programs look there as they start, and do without it.
    pub fn is_probed(&self) -> bool {
        is_probed(&self.path.to_string_lossy())
    }
}

#[derive(Debug)]
struct Mount {
    access: Access,
    link: Option<PathBuf>,
    class: Option<Class>,
    origin: Origin,
}

#[derive(Debug)]
pub struct View {
    mounts: BTreeMap<PathBuf, Mount>,
    project: PathBuf,
    home: Home,
    hidden: Vec<(Pattern, Origin)>,
    hidden_by_default: Hidden,
    /// The other names of hidden files.
    links: BTreeSet<PathBuf>,
    credentials: Credentials,
    has_image: bool,
}

/// What the host has at a path that a sandbox chose. The look never leaves the machine with that name.
pub fn on_host(path: &Path) -> Option<Metadata> {
    let mut above: Vec<_> = path.ancestors().skip(1).collect();
    while let Some(directory) = above.pop() {
        let handle =
            std::fs::File::options().read(true).custom_flags(OFlags::PATH.bits().cast_signed()).open(directory);
        if ASKS_A_SERVER.contains(&rustix::fs::fstatfs(handle.ok()?).ok()?.f_type) {
            return None;
        }
    }
    path.symlink_metadata().ok()
}

impl View {
    pub fn new(policy: &Policy, Resolved { root, workspace, .. }: &Resolved) -> Result<Self> {
        let mount = |(target, content, origin): (&Path, &Content, &Origin)| {
            let access = match content {
                Content::ReadOnly(_) | Content::Sysfs => Access::Read,
                Content::Overlay { .. } => Access::Copy,
                Content::Writable(_) => Access::Write,
                Content::Device { .. } => Access::Device,
                Content::Mask => Access::Hidden,
                _ => Access::Private,
            };
            let link = if let Content::Link(text) = content { Some(text.clone()) } else { None };
            (
                target.into(),
                Mount { access, link, class: content.source().map(|source| source.class), origin: origin.clone() },
            )
        };
        let added = policy.settings.credentials().map(|(pattern, _)| pattern);
        Ok(Self {
            mounts: root.iter().map(mount).collect(),
            project: policy.project.clone(),
            home: policy.home.clone(),
            hidden: policy.settings.hidden().map(|(pattern, origin)| (pattern.clone(), origin.clone())).collect(),
            hidden_by_default: workspace.hidden_by_default.clone(),
            links: workspace.links.others.clone(),
            credentials: Credentials::with(added).doing("read the `credential` globs")?,
            has_image: policy.settings.image().is_some(),
        })
    }

    /// Whether the path, in its written form, has the name of a credential under this policy.
    pub fn is_credential(&self, path: &str) -> bool {
        is_credential_in(&self.credentials, path)
    }

    /// The grants and devices through which a write reaches the host at once.
    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        let mounts = self.mounts.iter().filter(|(_, mount)| matches!(mount.access, Access::Write | Access::Device));
        mounts.map(|(target, _)| target.as_path())
    }

    fn holder(&self, path: &Path) -> Option<(&PathBuf, &Mount)> {
        path.ancestors().find_map(|above| self.mounts.get_key_value(above))
    }

    /// Whether a call that names `path` means the image's file. In the user's home directory it may mean the host's.
    fn is_in_image(&self, path: &Path) -> bool {
        self.has_image
            && self.holder(path).is_none()
            && !self.home.user.as_ref().is_some_and(|home| path.starts_with(home))
    }

    /// Whether the host's `path` may be out of sight. It makes no system call, so it can be asked of every record.
    pub fn may_hide(&self, path: &Path) -> bool {
        let is_shown = self.holder(path).is_some_and(|(_, mount)| mount.access.reaches_host() || mount.link.is_some());
        let hides_any = !self.hidden.is_empty() || !self.hidden_by_default.is_empty();
        !is_shown && !self.is_in_image(path)
            || hides_any && (path.starts_with(&self.project) || self.links.contains(path))
    }

    /// Whether `path` is in a system directory or a toolchain, which the sandbox has without a grant.
    pub fn is_installed(&self, path: &Path) -> bool {
        self.holder(path).is_some_and(|(_, mount)| matches!(mount.class, Some(Class::System | Class::Toolchain)))
    }

    /// Whether the sandbox has a directory there only to hold the mounts beneath it.
    pub fn is_above_a_mount(&self, path: &Path) -> bool {
        self.mounts.keys().any(|target| target != path && target.starts_with(path))
    }

    /// Follows the links that a call would meet.
    fn resolve(&self, path: &Path) -> PathBuf {
        let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut reached, mut left, mut links) = (PathBuf::new(), parts(path), 0);
        while let Some(part) = left.pop() {
            if part == ".." {
                reached.pop();
                continue;
            } else if part == "." {
                continue;
            }
            reached.push(part);
            let link = match self.holder(&reached) {
                Some((_, mount)) if mount.access.reaches_host() => reached.read_link().ok(),
                Some((_, mount)) => mount.link.clone(),
                None => None,
            };
            if let Some(link) = link
                && links < MAX_LINKS
            {
                links += 1;
                reached.pop();
                left.extend(parts(&link));
            }
        }
        reached
    }

    pub fn judge(&self, path: &Path) -> Ruling {
        let ruling = self.judge_as_spelt(self.resolve(path));
        if ruling.access == Access::Absent && is_packaged_setting(&self.home, &ruling.path) {
            let rule = Some(("/etc".into(), Origin::named("system: as its package installed it")));
            return Ruling { access: Access::Read, rule, ..ruling };
        }
        ruling
    }

    /// Follows no link, so it does not look at the host.
    pub fn judge_as_spelt(&self, path: PathBuf) -> Ruling {
        let hiding = path.strip_prefix(&self.project).ok().and_then(|inside| {
            self.hidden.iter().find(|(pattern, _)| {
                let matcher = pattern.matcher();
                // To hide everything in a directory is to hide the directory.
                let takes_whole = pattern.glob().glob().strip_suffix("/**").is_some_and(|rest| !rest.ends_with('*'));
                takes_whole && matcher.is_match(inside.join("any"))
                    || inside.ancestors().any(|above| above != Path::new("") && matcher.is_match(above))
            })
        });
        let is_credential =
            RelativePath::within(&self.project, &path).is_some_and(|it| self.hidden_by_default.covers(&it));
        let hiding = match hiding {
            Some((pattern, origin)) => Some((format!("hide {pattern}"), origin.clone())),
            None if is_credential => Some(("hide, unless `show` names it".into(), default_origin())),
            None if self.links.contains(&path) => {
                let origin = self.hidden.first().map_or_else(default_origin, |(_, origin)| origin.clone());
                Some(("hide, as it is a hard link to a hidden file".into(), origin))
            }
            None => None,
        };
        let (access, rule) = match (hiding, self.holder(&path)) {
            (Some(rule), _) => (Access::Hidden, Some(rule)),
            (None, Some((target, mount))) => (mount.access, Some((target.display().to_string(), mount.origin.clone()))),
            (None, None) if self.is_in_image(&path) => {
                (Access::Private, Some(("/".into(), Origin::named("the image"))))
            }
            (None, None) => (Access::Absent, None),
        };
        Ruling { path, access, rule }
    }
}
