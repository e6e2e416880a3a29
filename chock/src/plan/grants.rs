//! The project and the user's grants, checked against the host.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use chock_policy::Origin;
use chock_policy::plan::{Class, Content};
use rustix::fs::{Access, StatVfsMountFlags};

use super::system;
use crate::driver;
use crate::error::Result;
use crate::home::resolve;
use crate::policy::Policy;
use crate::root::{Root, source};
use crate::workspace::Setup;

/// Where the empty directory goes that stands in for no project.
const NO_PROJECT: &str = "/.chock/no-project";

/// Whether a link here is the system's own, such as /lib on some distributions, or the way to the home directory. No sandbox
/// could have made it.
fn is_system_link(link: &Path) -> bool {
    link.components().count() == 2
        || std::env::var_os("HOME").is_some_and(|home| Path::new(&home).starts_with(link))
        || system::DIRECTORIES.iter().chain(&["/etc", "/dev", "/sys"]).any(|above| link.starts_with(above))
}

/// The real path of a grant. Any other link on the way is refused: an earlier sandbox may have planted it.
fn real_path(path: &Path, origin: &Origin) -> Result<PathBuf> {
    let real = path.canonicalize().map_err(|error| {
        let remedy =
            if error.kind() == io::ErrorKind::NotFound { "create it, or drop the grant" } else { "drop the grant" };
        origin.error(format!("cannot grant {}: {error}", path.display()), remedy)
    })?;
    // Links come and go, so not finding one now proves nothing. The real path must be what the system's links explain.
    if real != path && real != through_system_links(path) {
        let link = path.ancestors().find(|part| part.is_symlink() && !is_system_link(part));
        let cause = format!(
            "cannot grant {}: {} is a link, which a sandbox could have planted",
            path.display(),
            link.map_or("a part of it".into(), |link| link.display().to_string())
        );
        return Err(origin.error(cause, format!("grant {} if that is what you mean", real.display())).into());
    }
    Ok(real)
}

/// `path` with the system's own links resolved, and no other.
fn through_system_links(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |above, name| {
        let part = above.join(name);
        if is_system_link(&part) { part.canonicalize().unwrap_or(part) } else { part }
    })
}

fn check_not_kernel(path: &Path, origin: &Origin) -> Result<()> {
    let remedy = match path {
        _ if path.parent().is_none() => "grant the directories that the command needs",
        _ if path.starts_with("/proc") => "each call has a /proc of its own",
        _ if path.starts_with("/dev") && !path.starts_with("/dev/shm") => "grant a device node with `--device`",
        _ => return Ok(()),
    };
    Err(origin.error(format!("cannot grant {}", path.display()), remedy).into())
}

fn add_path(
    root: &mut Root,
    path: &Path,
    origin: &Origin,
    content: fn(chock_policy::plan::Source) -> Content,
) -> Result<()> {
    check_not_kernel(path, origin)?;
    let real = real_path(path, origin)?;
    check_not_kernel(&real, origin)?;
    if !real.metadata().is_ok_and(|metadata| metadata.is_dir() || metadata.is_file()) {
        let cause = format!("cannot grant {}: it is not a file or a directory", path.display());
        return Err(origin.error(cause, "sockets and pipes cannot be granted").into());
    }
    // The link to the home directory comes with every sandbox.
    let is_at_home = std::env::var_os("HOME")
        .is_some_and(|home| path.strip_prefix(&home).is_ok_and(|rest| resolve(home.as_ref()).join(rest) == real));
    if real != path && !is_at_home && root.holder(path).is_none_or(|holder| matches!(holder, Content::Scratch { .. })) {
        root.put(path, Content::Link(real.clone()), origin);
    }
    root.put(real.clone(), content(source(real, Class::Granted)), origin);
    Ok(())
}

/// A node that the user cannot open would be there inside, and fail with no hint of why.
fn check_usable(node: &Path, origin: &Origin) -> Result<()> {
    let may = |access| rustix::fs::access(node, access).is_ok();
    let is_nodev = || rustix::fs::statvfs(node).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NODEV));
    let (cause, remedy) = if node.starts_with("/dev/pts") {
        ("it is one of the host's terminals", "each sandbox has terminals of its own")
    } else if !may(Access::READ_OK) && !may(Access::WRITE_OK) {
        ("you may not open it", "join the group that owns it")
    } else if !rustix::process::geteuid().is_root() && is_nodev() {
        ("its filesystem is mounted `nodev`", "grant the node in /dev")
    } else {
        return Ok(());
    };
    Err(origin.error(format!("cannot grant {}: {cause}", node.display()), remedy).into())
}

fn add_device(root: &mut Root, path: &Path, origin: &Origin, own_devices: Option<&[&str]>) -> Result<()> {
    if matches!(root.holder(path), Some(Content::Device { .. })) {
        return Ok(());
    }
    let source = match own_devices {
        Some(nodes) if nodes.iter().any(|own| path == Path::new(own)) => path.into(),
        Some(nodes) => {
            let cause = format!("cannot grant {}: a guest cannot reach the host's hardware", path.display());
            return Err(origin
                .error(cause, format!("use `--driver native`; a guest has only {}", nodes.join(", ")))
                .into());
        }
        None => {
            let real = real_path(path, origin)?;
            if !real
                .metadata()
                .is_ok_and(|node| node.file_type().is_char_device() || node.file_type().is_block_device())
            {
                let cause = format!("{} is not a device node", path.display());
                return Err(origin.error(cause, "grant it with `--read` or `--write`").into());
            }
            check_usable(&real, origin)?;
            real
        }
    };
    root.put(path, Content::Device { source, number: None }, origin);
    Ok(())
}

/// Returns the rule that names the project.
fn check_project(policy: &Policy) -> Result<Origin> {
    let Policy { settings, home, project, .. } = policy;
    let origin = settings.project().map_or_else(|| Origin::named("the project"), |(_, origin)| origin.clone());
    let refuse =
        |why: String, remedy| Err(origin.error(format!("cannot use {}: {why}", project.display()), remedy).into());
    if project.parent().is_none()
        || home.user.as_ref().is_some_and(|user| user.starts_with(project)) && settings.project().is_none()
    {
        return refuse("the sandbox would see all of your home directory".into(), "run chock in a project's directory");
    }
    if let Some(own) = [&home.state, &home.config].into_iter().find(|own| own.starts_with(project)) {
        return refuse(format!("it holds chock's own {}", own.display()), "set CHOCK_HOME to a directory outside it");
    }
    check_not_kernel(project, &origin)?;
    if let Some((_, grant)) = settings.reads().chain(settings.writes()).find(|(path, _)| path == project) {
        return Err(grant
            .error("this is the project, which is there already", "drop the grant; `--in-place` makes it live")
            .into());
    }
    Ok(origin)
}

/// Keeps calls from the files that decide or record what sandboxes do.
fn guard_own_files(root: &mut Root, policy: &Policy) -> Result<()> {
    // A snapshot holds the kernel secrets of every guest that starts from it.
    let snapshots = chock_image::snapshot_directory().ok().map(|cache| resolve(&cache));
    let directories = [Some(policy.home.state.clone()), Some(policy.home.config.clone()), snapshots];
    let image = chock_image::cache_directory().ok().map(|cache| resolve(&cache));
    let packaged = chock_image::packaged_directory();
    let log = policy.settings.audit().map(|(path, _)| resolve(path));
    for (target, content, origin) in root.iter() {
        let is_inside = directories.iter().flatten().any(|own| target.starts_with(own));
        let is_granted = content.source().is_some_and(|source| source.class == Class::Granted);
        let reached = directories.iter().chain([&image, &packaged, &log]).flatten().find(|own| {
            is_granted && is_inside && target.starts_with(own)
                || matches!(content, Content::Writable(_)) && (own.starts_with(target) || target.starts_with(own))
        });
        if let Some(own) = reached {
            let cause = format!("cannot grant {}: calls would reach chock's own {}", target.display(), own.display());
            return Err(origin.error(cause, "grant less, or keep chock's files elsewhere").into());
        }
    }
    for own in directories.into_iter().flatten() {
        if root.shows(&own) {
            root.put(own, Content::Mask, &Origin::named("chock's own files"));
        }
    }
    Ok(())
}

fn add_grants(root: &mut Root, policy: &Policy) -> Result<()> {
    let settings = &policy.settings;
    for (path, origin) in settings.writes() {
        add_path(root, path, origin, Content::Writable)?;
    }
    for (path, origin) in settings.reads() {
        add_path(root, path, origin, Content::ReadOnly)?;
    }
    for (path, origin) in settings.devices() {
        add_device(root, path, origin, driver::abilities(policy).own_devices)?;
    }
    guard_own_files(root, policy)
}

pub fn add(root: &mut Root, policy: &Policy, layer: &Path) -> Result<Setup> {
    let origin = check_project(policy)?;
    Setup::new(root, policy, layer, &origin, |root| {
        if !policy.has_project() {
            root.rename(&policy.project, NO_PROJECT);
        }
        add_grants(root, policy)
    })
}
