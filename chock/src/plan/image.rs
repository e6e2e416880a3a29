//! What differs in the plan when the root is an image.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use chock_policy::Origin;
use chock_policy::plan::Content;

use super::environment::SYSTEM_PATH;
use super::system::User;
use crate::error::{Error, ErrorKind, Result};
use crate::policy::{Policy, UnpackedImage};
use crate::root::Root;
use crate::workspace::Setup;

/// The image's home directories are its own, so the user's git settings come in as the system's.
const GIT_HOME: &str = "/.chock/git";
/// Calls may write to the whole image, and Landlock passes that right down. So these are read-only mounts.
const FRAMES: [&str; 3] = ["/.chock", "/dev", "/sys"];
/// Where a grant takes away the right to reach sockets in the whole image, these two still have it.
const FIXED: [(&str, u32); 2] = [("/run", 0o755), ("/tmp", 0o1777)];

/// Returns the environment.
pub fn add(
    root: &mut Root,
    policy: &Policy,
    user: &User,
    workspace: &mut Setup,
) -> Result<BTreeMap<OsString, OsString>> {
    let mut variables =
        BTreeMap::from([("PATH".into(), SYSTEM_PATH.join(":").into()), ("HOME".into(), user.home.clone().into())]);
    if policy.settings.home().is_some() {
        if user.home.parent().is_none() {
            let cause =
                format!("user {} has no home directory in the image; drop `--home`, or name another user", user.name);
            return Err(Error::new(ErrorKind::Policy, cause));
        }
        root.put(&user.home, Content::Scratch { mode: 0o700 }, &Origin::named("the named home"));
    }
    if policy.has_project() {
        workspace.add_git(root, &policy.project, GIT_HOME.as_ref());
        let settings = Path::new(GIT_HOME).join(".gitconfig");
        if let Some(Content::File(own)) = root.at(&settings) {
            let both = [b"[include]\n\tpath = /etc/gitconfig\n", own.as_slice()].concat();
            root.put(&settings, Content::File(both), &Origin::named("git's settings"));
            variables.insert("GIT_CONFIG_SYSTEM".into(), settings.into());
        }
    }
    let assignments = policy.image.iter().flat_map(|image| &image.described.environment);
    let assignments =
        assignments.filter_map(|assignment| assignment.split_once('=')).filter(|(name, _)| !name.is_empty());
    variables.extend(assignments.map(|(name, value)| (name.into(), value.into())));
    Ok(variables)
}

pub fn directory(image: &UnpackedImage) -> PathBuf {
    Path::new("/").join(&image.described.directory).components().collect()
}

/// The image goes in last, so that to the rest of the plan it is like an empty root.
pub fn put_beneath(root: &mut Root, image: &UnpackedImage) {
    let origin = Origin::named("the image");
    root.put("/", Content::Image { layers: image.layers.clone(), directory: directory(image) }, &origin);
    let parts = FRAMES.map(|target| (target, Content::Frame)).into_iter();
    for (target, content) in parts.chain(FIXED.map(|(target, mode)| (target, Content::Fixed { mode }))) {
        if !root.has(target.as_ref()) {
            root.put(target, content, &origin);
        }
    }
}
