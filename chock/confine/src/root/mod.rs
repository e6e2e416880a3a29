//! The private root: a read-only tmpfs that holds what a plan names and nothing else, or an image with that on top.
//!
//! Each source is opened once, with no link on the way, and mounted by that descriptor. Mount points are made only on
//! filesystems of Chock's own, so building a root never writes to the host.

mod amend;
mod cover;
mod draft;
mod extend;
mod home;
mod image;
mod overlay;
mod scratch;
mod sources;
mod tree;

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use chock_policy::plan::{Class, Content, Node, Scratch, Source};
use rustix::fs::{AtFlags, FileType};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountPropagationFlags, OpenTreeFlags};

pub use self::amend::{Amender, CoverLayer};
pub use self::draft::Draft;
pub use self::extend::{Extender, attach_copy, copy_mount, copy_read_only};
pub(crate) use self::image::overlay_for_unpacking;
use self::overlay::Marks;
use self::scratch::{ScratchArea, give_to_calls};
use self::sources::Sources;
use self::tree::Tree;
use crate::identity::Identity;
use crate::mountinfo::{self, Mount};
use crate::mounting::{NO_PRIVILEGE, READ_ONLY, attach, new_filesystem};
use crate::procfs::{CONTAINER_REMEDY, new_procfs};
use crate::{During, Error, Layer, Result, sys};

/// An empty, read-only directory in every call's root.
pub const EMPTY_DIRECTORY: &str = "/dev/empty";

/// A handle on each of these files that is still there. While it is kept, no other file gets that inode.
pub fn hold_files(paths: &[PathBuf]) -> Result<Vec<OwnedFd>> {
    if !paths.is_empty() {
        crate::rlimits::raise_open_files()?;
    }
    let has_gone = |error: &Error| matches!(error.errno(), Some(libc::ENOENT | libc::ENOTDIR));
    paths.iter().map(|path| sources::open(path)).filter(|opened| !opened.as_ref().is_err_and(has_gone)).collect()
}

#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    pub nodes: &'a [Node],
    pub scratch: &'a Scratch,
    pub identity: Identity,
    pub seal: Seal,
    /// As [`Plan::kept`](chock_policy::plan::Plan::kept).
    pub kept: Option<&'a Path>,
    /// As [`Plan::inherited`](chock_policy::plan::Plan::inherited).
    pub inherited: &'a [PathBuf],
    /// Whether grants may be added later, by an [`Extender`].
    pub is_extensible: bool,
    /// Whether `fsync` reaches the host's disk in an image's root and in an inherited home directory. That costs a flush
    /// of the whole filesystem at the end.
    pub is_durable: bool,
}

impl<'a> Layout<'a> {
    /// For a root that ends with its process, and never grows.
    pub fn fixed(nodes: &'a [Node], scratch: &'a Scratch, identity: Identity, seal: Seal) -> Self {
        Self { nodes, scratch, identity, seal, kept: None, inherited: &[], is_extensible: false, is_durable: false }
    }
}

/// Which read-only grants get an overlay in front. A read-only mount keeps nobody from the host's sockets and pipes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seal {
    /// Something else stands between the grants and the host.
    Nothing,
    /// Landlock guards sockets. It guards pipes too, except where the right to write passes down from above.
    BeneathWritable,
    Everything,
}

struct Builder<'a> {
    layout: Layout<'a>,
    tree: Tree,
    sources: Sources,
    scratch: ScratchArea,
    /// The directories that have a mount somewhere beneath them, which an overlay would not show.
    above_mounts: HashSet<PathBuf>,
    /// The targets so far beneath which Landlock lets calls write.
    writable: HashSet<PathBuf>,
    unsealed: Vec<PathBuf>,
    covers: Vec<CoverLayer>,
    /// The home directory, if it outlasts the sandbox and so may hold anything already.
    used_home: Option<PathBuf>,
    /// Each becomes read-only once all that goes in it is there.
    bases: Vec<(PathBuf, OwnedFd)>,
}

/// What is left of building a root.
#[derive(Debug)]
pub struct Entered {
    /// The grants that should have been sealed and could not be.
    pub unsealed: Vec<PathBuf>,
    /// For an [`Amender`].
    pub covers: Vec<CoverLayer>,
    /// For an [`Extender`], if the layout asked for one: a writable copy of each read-only mount of Chock's own, by target.
    pub writable: Vec<(PathBuf, OwnedFd)>,
}

fn writable_copy(mount: BorrowedFd<'_>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    mount::open_tree(mount, "", flags).during(Layer::Mounts, "keep the private root open for later grants")
}

/// Builds the root and moves this process into it, leaving the host's tree behind. The process must have a mount and a
/// pid namespace of its own.
pub fn enter(layout: Layout<'_>) -> Result<Entered> {
    detach_from_the_host(MountPropagationFlags::PRIVATE)?;
    Builder::new(layout)?.finish(&mountinfo::read()?, layout.nodes)
}

fn detach_from_the_host(propagation: MountPropagationFlags) -> Result<()> {
    mount::mount_change("/", propagation | MountPropagationFlags::REC)
        .during(Layer::Mounts, "detach from the host's mounts")
        .map_err(|error| error.remedy(crate::process::USER_NAMESPACE_REMEDY))
}

/// What `make` creates gets exactly the mode that it asks for.
fn without_umask<T>(make: impl FnOnce() -> T) -> T {
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    let made = make();
    rustix::process::umask(umask);
    made
}

impl<'a> Builder<'a> {
    fn new(layout: Layout<'a>) -> Result<Self> {
        let tree = Tree::new().during(Layer::Mounts, "create the private root")?;
        if layout.is_extensible {
            give_to_calls(tree.root(), ".", layout.identity).during(Layer::Mounts, "hand over the private root")?;
        }
        let scratch = without_umask(|| ScratchArea::new(&tree, layout.scratch, layout.identity))
            .during(Layer::Mounts, "create the scratch area")?;
        Ok(Self {
            layout,
            tree,
            sources: Sources::new(layout.identity),
            scratch,
            above_mounts: HashSet::new(),
            writable: HashSet::new(),
            unsealed: Vec::new(),
            covers: Vec::new(),
            used_home: None,
            bases: Vec::new(),
        })
    }

    fn place_all<'node>(&mut self, nodes: impl IntoIterator<Item = &'node Node>) -> Result<()> {
        without_umask(|| nodes.into_iter().try_for_each(|node| self.place(node)))
    }

    /// Places the nodes that are still missing, and enters the root. `mounts` are the host's.
    fn finish<'node>(mut self, mounts: &[Mount], nodes: impl IntoIterator<Item = &'node Node>) -> Result<Entered> {
        self.above_mounts = mounts.iter().flat_map(|mount| mount.point.ancestors().skip(1)).map(Into::into).collect();
        self.place_all(nodes)?;
        let Self { layout, tree, scratch, unsealed, covers, bases, .. } = self;
        let mut writable = Vec::new();
        if layout.is_extensible && !tree.is_image() {
            writable.push(("/".into(), writable_copy(tree.root())?));
        }
        for (target, base) in bases {
            if layout.is_extensible {
                writable.push((target, writable_copy(base.as_fd())?));
            }
            sys::set_mount_attributes(base.as_fd(), READ_ONLY, None, false)
                .during(Layer::Mounts, "make the system's settings read-only")?;
        }
        scratch.put_away(&tree).during(Layer::Mounts, "enter the private root")?;
        tree.pivot().during(Layer::Mounts, "enter the private root")?;
        Ok(Entered { unsealed, covers, writable })
    }

    fn place(&mut self, Node { target, content }: &Node) -> Result<()> {
        let placing = format_args!("put {} in the sandbox", target.display());
        if content.is_own_and_writable() || matches!(content, Content::Writable(_)) {
            self.writable.insert(target.clone());
        }
        let mount = match content {
            Content::Image { layers, directory } => return self.place_image(layers, directory),
            Content::Frame => return self.place_frame(target),
            Content::Fixed { mode } => return self.place_fixed(target, *mode),
            Content::File(bytes) => return self.place_file(target, bytes).during(Layer::Mounts, placing),
            Content::Link(text) => return self.place_link(target, text).during(Layer::Mounts, placing),
            Content::Home(named) => return self.place_home(target, named.as_ref()),
            Content::Base(source) => return self.place_base(target, source),
            Content::Reserve(share) => return self.place_reserve(target, share),
            Content::Sysfs if !target.exists() => return Ok(()),
            Content::Sysfs => {
                self.sources.bind(&Source { path: target.clone(), class: Class::System }, READ_ONLY, false)?
            }
            Content::Mask => return self.scratch.mask(&self.tree, target).during(Layer::Mounts, placing),
            Content::ReadOnly(source) => return self.place_read_only(target, source),
            Content::Overlay { lower, layer, cover, pinned } => {
                return self.place_overlay(target, lower, layer.as_deref(), cover, pinned.as_ref());
            }
            Content::Writable(source) => {
                if self.layout.seal == Seal::Everything && source.class == Class::Granted {
                    self.unsealed.push(target.clone());
                }
                self.sources.bind(source, NO_PRIVILEGE, true)?
            }
            Content::Device { source, number } => {
                self.sources.device(source, *number, |original| self.scratch.device(original))?
            }
            Content::Scratch { mode } => {
                let mount = self.scratch.directory(*mode).during(Layer::Mounts, placing)?;
                self.tree.adopt(&mount).during(Layer::Mounts, placing)?;
                mount
            }
            Content::Terminals => {
                let options = [("ptmxmode", "0666"), ("mode", "0600"), ("max", "1024")];
                let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
                new_filesystem("devpts", &options, attributes).during(Layer::Mounts, placing)?
            }
            // Each call mounts its own over this one, which the kernel allows only while a whole procfs is in view.
            Content::Proc => {
                self.tree.directory(EMPTY_DIRECTORY.as_ref()).during(Layer::Mounts, placing)?;
                new_procfs().during(Layer::Mounts, placing).map_err(|error| error.remedy(CONTAINER_REMEDY))?
            }
        };
        self.mount(&mount, target)
    }

    fn place_file(&self, target: &Path, content: &[u8]) -> io::Result<()> {
        match self.used_home_above(target) {
            Some(home) => home::put_file(&self.tree, home, target, content),
            None => self.in_place_of_any(target, FileType::RegularFile, || self.tree.file(target, content)),
        }
    }

    fn place_link(&self, target: &Path, text: &Path) -> io::Result<()> {
        match self.used_home_above(target) {
            Some(home) => home::put_link(&self.tree, home, target, text),
            None => self.in_place_of_any(target, FileType::Symlink, || self.tree.link(target, text)),
        }
    }

    /// A base or an image may have a file of that name already.
    fn in_place_of_any(&self, target: &Path, kind: FileType, make: impl Fn() -> io::Result<()>) -> io::Result<()> {
        if self.tree.is_image() {
            home::remove_leaf(&self.tree, target);
            home::clear_the_way(&self.tree, "/".as_ref(), target, kind)?;
        }
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !self.bases.is_empty() => {
                home::replace(&self.tree, target, make)
            }
            made => made,
        }
    }

    fn place_home(&mut self, target: &Path, named: Option<&Source>) -> Result<()> {
        let mount = if let Some(source) = named {
            self.sources.bind(source, NO_PRIVILEGE, true)?
        } else if let Some(overlay) = self.inherited_home()? {
            overlay
        } else {
            self.sources.bind(
                &Source { path: self.kept_directory("home")?, class: Class::System },
                NO_PRIVILEGE,
                true,
            )?
        };
        self.mount(&mount, target)?;
        self.used_home = Some(target.into());
        self.tree.adopt(&mount).during(Layer::Mounts, "put the home directory in the sandbox")
    }

    fn place_base(&mut self, target: &Path, source: &Source) -> Result<()> {
        let placing = format_args!("put {} in the sandbox", target.display());
        let lower = self.sources.bind(source, READ_ONLY, false)?;
        self.mount(&lower, target)?;
        let layer = self.scratch.layer().during(Layer::Mounts, placing)?;
        let base = overlay::writable(&[&lower], &layer, self.layout.identity, self.marks(), true)
            .during(Layer::Mounts, placing)?;
        attach(&base, &lower).during(Layer::Mounts, placing)?;
        self.tree.adopt(&base).during(Layer::Mounts, placing)?;
        self.bases.push((target.into(), base));
        Ok(())
    }

    fn place_reserve(&mut self, target: &Path, share: &Path) -> Result<()> {
        let mount = self.sources.bind(&Source { path: share.into(), class: Class::System }, NO_PRIVILEGE, true)?;
        self.mount(&mount, target)?;
        let above = target.parent().and_then(|above| above.strip_prefix("/").ok()).unwrap_or(target);
        rustix::fs::chmodat(self.tree.root(), above, 0.into(), AtFlags::empty())
            .during(Layer::Mounts, "close the place of later grants")
    }

    fn is_on_host(&self) -> bool {
        matches!(self.layout.scratch, Scratch::HostMemory { .. })
    }

    fn marks(&self) -> Marks {
        match (self.layout.identity.privileged, self.layout.inherited) {
            (false, _) => Marks::User,
            (true, []) => Marks::Redirects,
            (true, _) => Marks::NoNewRedirects,
        }
    }

    fn used_home_above(&self, target: &Path) -> Option<&Path> {
        self.used_home.as_deref().filter(|home| target.starts_with(home))
    }

    fn mount(&self, mount: &OwnedFd, target: &Path) -> Result<()> {
        let place = || {
            if let Some(home) = self.used_home_above(target).or(self.tree.is_image().then_some("/".as_ref())) {
                let wanted = if tree::is_directory(mount)? { FileType::Directory } else { FileType::RegularFile };
                home::clear_the_way(&self.tree, home, target, wanted)?;
            }
            self.tree.mount(mount, target)
        };
        place().during(Layer::Mounts, format_args!("put {} in the sandbox", target.display()))
    }

    /// The calls' directory of this name among those that outlast the sandbox. It is made if it is missing.
    fn kept_directory(&self, name: &str) -> Result<PathBuf> {
        let kept =
            self.layout.kept.ok_or_else(|| Error::new(Layer::Mounts, "keep the home directory", "it has no place"))?;
        let parent = sources::open(kept)?;
        let made = match rustix::fs::mkdirat(&parent, name, 0o700.into()) {
            Err(Errno::EXIST) => Ok(()),
            made => made.and_then(|()| give_to_calls(&parent, name, self.layout.identity)),
        };
        made.during(Layer::Mounts, format_args!("create {name} in {}", kept.display()))?;
        Ok(kept.join(name))
    }

    fn place_read_only(&mut self, target: &Path, source: &Source) -> Result<()> {
        let placing = format_args!("put {} in the sandbox", target.display());
        let mount = self.sources.bind(source, READ_ONLY, false)?;
        self.mount(&mount, target)?;
        let needs_seal = match self.layout.seal {
            Seal::Nothing => false,
            Seal::BeneathWritable => target.ancestors().any(|above| self.writable.contains(above)),
            Seal::Everything => true,
        };
        if needs_seal && source.class == Class::Granted {
            match overlay::seal(&mount, &self.scratch, self.above_mounts.contains(&source.path))
                .during(Layer::Mounts, placing)?
            {
                overlay::Seal::Needless => {}
                overlay::Seal::Made(seal) => attach(&seal, &mount).during(Layer::Mounts, placing)?,
                overlay::Seal::Impossible => self.unsealed.push(target.into()),
            }
        }
        Ok(())
    }

    fn place_overlay(
        &mut self,
        target: &Path,
        lower: &Source,
        layer: Option<&Path>,
        covers: &[PathBuf],
        pinned: Option<&Source>,
    ) -> Result<()> {
        let placing = format_args!("put a throwaway copy of {} in the sandbox", target.display());
        if layer.is_some() && self.above_mounts.contains(&lower.path) {
            return Err(Error::new(
                Layer::Mounts,
                placing.to_string(),
                "there is a mount inside it, which an overlay cannot span",
            )
            .remedy("pass `--workspace copy`"));
        }
        // A cache that cannot be mapped is still of use, though its files cannot be changed.
        let mount = self.sources.bind(lower, READ_ONLY, layer.is_some())?;
        // An overlay takes only layers that are mounted, so the lower one goes where the overlay will cover it.
        self.mount(&mount, target)?;
        // On the host, the project may get files to hide at any time. In a guest the file server hides those.
        let is_amendable = layer.is_some() && self.is_on_host();
        let (layer, inherited) = match layer {
            Some(path) => (sources::open(path)?, self.inherited(&path.join("upper"))?),
            None => {
                let name = blake3::hash(target.as_os_str().as_encoded_bytes()).to_hex();
                self.kept_layer(&format!("cache-{name:.16}"))?
            }
        };
        let cover = (is_amendable || !covers.is_empty()).then(|| {
            let layer = self.scratch.layer()?;
            cover::fill(&layer, &mount, covers, self.layout.identity).map(|()| layer)
        });
        let cover = cover.transpose().during(Layer::Mounts, format_args!("hide files in {}", target.display()))?;
        let pinned = pinned.map(|source| self.sources.bind(source, READ_ONLY, true)).transpose()?;
        if let Some(pinned) = &pinned {
            attach(pinned, &mount).during(Layer::Mounts, placing)?;
        }
        let layers: Vec<_> = inherited.iter().chain(&pinned).chain(&cover).chain([&mount]).collect();
        // What a guest has not synced dies with its machine, while the host's page cache outlives any sandbox.
        let overlay = overlay::writable(&layers, &layer, self.layout.identity, self.marks(), self.is_on_host())
            .during(Layer::Mounts, placing)
            .map_err(|error| error.remedy(overlay::REMEDY))?;
        self.covers.extend(cover.map(|directory| CoverLayer { target: target.into(), directory }));
        attach(&overlay, &mount).during(Layer::Mounts, placing)?;
        self.tree.adopt(&overlay).during(Layer::Mounts, placing)
    }
}
