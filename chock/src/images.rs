//! Getting an image ready for a sandbox: pulling it, and unpacking it in the form that the driver takes.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chock_common::Context as _;
use chock_confine::identity::Identity;
use chock_oci::unpack::{Facts, Form, Job};
use chock_oci::{Digest, Image, Platform, Store};
use chock_policy::user::Account;
use chock_policy::{Reference, User};

use crate::driver;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::files::remove_tree;
use crate::home::{Home, create_private};
use crate::policy::{Policy, UnpackedImage};
use crate::spawner::{Role, errand};
use crate::state::{Life, Stored};

/// It keeps the descriptor that it is given, the lock on its draft, for as long as it may write.
pub const UNPACKER: Role = Role {
    name: "unpacker",
    run: |given| errand::serve(given, |job: Job, _turn| job.run().map_err(|cause| Error::new(ErrorKind::Io, cause))),
};

/// An overlay takes only so many, and forks add theirs. An image's further layers are unpacked into its last one.
const MAX_STACKED: usize = 32;
const FACTS: &str = "facts.json";

pub fn open_store(home: &Home) -> Result<Store> {
    Ok(Store::open(&home.state.join("images")).doing("open the store of images")?)
}

/// Gives the policy its image. The store must be kept open until the sandbox has a record that names the image.
pub fn prepare(policy: Policy) -> Result<(Policy, Option<Store>)> {
    let Some((reference, _)) = policy.settings.image() else { return Ok((policy, None)) };
    let (store, platform) = (open_store(&policy.home)?, Platform::of_this_host());
    let known = match (&policy.image_digest, reference) {
        (Some(digest), _) => Some(store.image(digest).doing("read the store of images")?.ok_or_else(|| {
            Error::state(format_args!("the sandbox's image {digest} has been removed; start a new sandbox"))
        })?),
        (None, Reference::Registry { .. }) => store.find(reference, &platform).doing("read the store of images")?,
        // A file may have been built again, and to look costs little.
        (None, _) => None,
    };
    let unpacked = match known {
        Some(image) => {
            Unpacker { policy: &policy, store: &store, image: &image }.unpack().map_err(|it| failed(reference, it))?
        }
        None => pull(&policy, &store, reference, &platform)?,
    };
    let image_digest = Some(unpacked.described.digest.clone());
    Ok((Policy { image_digest, image: Some(Arc::new(unpacked)), ..policy }, Some(store)))
}

/// The cause may quote the image or its registry.
fn failed(reference: &Reference, cause: impl std::fmt::Display) -> Error {
    Error::in_layer("image", printable(&format!("cannot use the image {reference}: {cause}"), 4096))
}

/// Gets the image that `reference` stands for now. After a failure the store must not be used any more.
pub fn pull(policy: &Policy, store: &Store, reference: &Reference, platform: &Platform) -> Result<UnpackedImage> {
    let attempt = || -> Result<_> {
        let image = chock_oci::fetch(store, reference, platform, policy.progress).map_err(Error::state)?;
        let unpacked = Unpacker { policy, store, image: &image }.unpack()?;
        store.record(reference, platform, &image).doing("record it")?;
        Ok(unpacked)
    };
    attempt().map_err(|cause| {
        // What was cut off stays, for the next try to go on with.
        let is_resumable = |path: &Path| path.extension().is_some_and(|extension| extension == "partial");
        if store.try_take_whole() {
            _ = remove_garbage(&policy.home, store, is_resumable);
        }
        failed(reference, cause)
    })
}

/// The sandboxes that could not run or start again without their image, each with its digest.
pub fn dependents(home: &Home) -> Result<Vec<(Stored, Digest)>> {
    let has_state = |stored: &Stored| {
        stored.record.persistent || stored.life() == Life::Running || stored.layer().exists() || stored.disk().exists()
    };
    let listed = Stored::listed(home)?.into_iter().filter(has_state);
    Ok(listed.filter_map(|stored| stored.record.image.clone().map(|digest| (stored, digest))).collect())
}

/// For the holder of the whole store.
pub fn remove_garbage(home: &Home, store: &Store, stays: impl Fn(&Path) -> bool) -> Result<()> {
    let in_use: Vec<_> = dependents(home)?.into_iter().map(|(_, digest)| digest).collect();
    for path in store.garbage(&in_use).doing("list the store of images")?.iter().filter(|path| !stays(path)) {
        // A tree that is half gone must not keep the name of a whole one.
        let doomed = path.with_extension("removing");
        let remove = || {
            if *path != doomed {
                remove_tree(&doomed)?;
                fs::rename(path, &doomed)?;
            }
            remove_tree(&doomed)
        };
        remove().doing_to("remove", path.display())?;
    }
    Ok(())
}

struct Unpacker<'a> {
    policy: &'a Policy,
    store: &'a Store,
    image: &'a Image,
}

fn read_facts(tree: &Path) -> Result<Facts> {
    let read = || io::Result::Ok(serde_json::from_slice(&fs::read(tree.join(FACTS))?)?);
    Ok(read().doing_to("read", tree.join(FACTS).display())?)
}

impl Unpacker<'_> {
    fn unpack(&self) -> Result<UnpackedImage> {
        let (identity, count) = (Identity::of_this_process()?, self.image.layers.len());
        let user = match self.policy.settings.user() {
            Some((user, _)) => user.clone(),
            None if self.image.user.is_empty() => User::root(),
            None => self.image.user.parse().map_err(Error::state)?,
        };
        let account_in = |facts: &Facts| user.resolve(&facts.passwd, &facts.group).map_err(Error::state);
        let described = self.image.clone();
        if driver::abilities(self.policy).has_own_disk {
            let tree = self.make(0..count, "flat", identity, Form::Flat, true)?;
            let facts = read_facts(&tree)?;
            return Ok(UnpackedImage {
                described,
                layers: vec![tree.join("upper")],
                account: account_in(&facts)?,
                owners: facts.owners,
            });
        }
        let with_all = identity.with_all_users()?;
        // Which user is the owner decides the ids of the layers' files, and only the image knows what a name stands for.
        let account = if user.is_root() {
            Account::root()
        } else {
            account_in(&read_facts(&self.make(0..count, "users", identity, Form::Flat, false)?)?)?
        };
        let (owner, others) = (account.ids, with_all.others.unwrap_or(identity.outside));
        let name = format!("{}-{}-{}-{}-{}", owner.uid, owner.gid, identity.outside.gid, others.uid, others.gid);
        let mut layers = Vec::new();
        for first in 0..count.min(MAX_STACKED) {
            let range = first..if first + 1 == MAX_STACKED { count } else { first + 1 };
            let tree = self.make(range, &name, with_all, Form::Layer { beneath: layers.clone(), owner }, true)?;
            layers.insert(0, tree.join("upper"));
        }
        Ok(UnpackedImage { described, layers, owners: Vec::new(), account })
    }

    /// Returns the directory that has those layers in that form. It is made unless the store has it.
    fn make(
        &self,
        range: std::ops::Range<usize>,
        name: &str,
        identity: Identity,
        mut form: Form,
        keeps_files: bool,
    ) -> Result<PathBuf> {
        let tree = self.store.tree(self.image, range.end, name);
        if tree.exists() {
            return Ok(tree);
        }
        let (turn, draft) = (Store::take_turn(&tree).doing("wait for another pull")?, tree.with_extension("draft"));
        if tree.exists() {
            return Ok(tree);
        }
        let layers: Vec<_> =
            self.image.layers[range.clone()].iter().map(|it| (it.clone(), self.store.blob(&it.blob))).collect();
        let step = format!("unpacking layer {} of {}", range.end, self.image.layers.len());
        let _shown = self.policy.progress.begin(&step, layers.iter().map(|(layer, _)| layer.bytes).sum());
        let fill = || -> Result<()> {
            remove_tree(&draft).doing("clear an earlier try")?;
            let start = draft.join(if matches!(form, Form::Flat) { "upper" } else { "empty" });
            create_private(&start)?;
            fs::set_permissions(&start, fs::Permissions::from_mode(0o755)).doing("make room")?;
            if let Form::Layer { beneath, .. } = &mut form
                && beneath.is_empty()
            {
                beneath.push(start);
            }
            let facts: Facts =
                errand::run(UNPACKER, &Job { identity, layers, draft: draft.clone(), form }, &[turn.as_fd()])?;
            let finish = || {
                fs::write(draft.join(FACTS), serde_json::to_vec(&facts)?)?;
                let unwanted = ["work", "empty"].into_iter().chain((!keeps_files).then_some("upper"));
                unwanted.into_iter().try_for_each(|name| remove_tree(&draft.join(name)))?;
                rustix::fs::syncfs(File::open(&draft)?)?;
                fs::rename(&draft, &tree)?;
                File::open(tree.parent().unwrap_or(&tree))?.sync_all()
            };
            Ok(finish().doing("store its files")?)
        };
        fill().inspect_err(|_| _ = remove_tree(&draft))?;
        Ok(tree)
    }
}
