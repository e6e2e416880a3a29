//! Sends the changes on the guest's disk to the host, which never reads that disk itself.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use chock_changes::{Hidden, Mounter, Overlay, RelativePath, Workspace};
use chock_confine::process::{self, Child, Namespaces};
use chock_confine::{During, Layer, Result};
use chock_keeper::streams::Streams;
use chock_policy::plan::{Content, Plan};
use chock_wire::GUEST_LAYER;
use chock_wire::changes::{Opening, PORT, SENT};
use rustix::process::Signal;

type Sent = std::result::Result<(), Box<dyn Error>>;

pub(crate) struct Exporter<'a> {
    trees: Vec<Tree<'a>>,
    /// Answers the host's requests while init watches over the keeper.
    server: Option<Child>,
}

struct Tree<'a> {
    lower: &'a Path,
    layer: &'a Path,
    hidden: Hidden,
    max_bytes: u64,
}

impl<'a> Exporter<'a> {
    /// Makes the layers that `plan` names, and starts to answer requests.
    pub(crate) fn start(plan: &'a Plan) -> Result<Self> {
        let mut trees = Vec::new();
        for node in &plan.nodes {
            let Content::Overlay { lower, layer: Some(layer), cover, pinned } = &node.content else { continue };
            fs::create_dir_all(layer).during(Layer::Guest, "prepare the scratch disk")?;
            let is_pinned = |path: &Path| pinned.as_ref().is_some_and(|pinned| pinned.path.join(path).exists());
            let absent = cover.iter().filter(|path| !is_pinned(path));
            let hidden = absent.filter_map(|path| RelativePath::new(path.as_os_str().as_bytes()).ok()).collect();
            trees.push(Tree { lower: &lower.path, layer, hidden, max_bytes: plan.limits.file_bytes.value });
        }
        let serve = || {
            while answer_a_request(&trees).is_ok() {}
            0
        };
        let server = if trees.is_empty() { None } else { Some(process::fork(Namespaces::empty(), serve)?) };
        Ok(Self { trees, server })
    }

    /// Sends the last change sets. No call may be running. Says whether nothing was changed.
    pub(crate) fn finish(self) -> bool {
        if let Some(server) = self.server {
            server.signal(Signal::KILL);
            _ = server.wait();
        }
        if let Err(error) = self.trees.iter().try_for_each(|tree| tree.send(true)) {
            let cause = explain(&*error);
            let tell = |mut stream: File| stream.write_all(cause.as_bytes()).map(|()| hand_over(stream));
            if open(Opening::Failed).and_then(tell).is_err() {
                _ = writeln!(io::stderr(), "chock: {cause}");
            }
            return false;
        }
        let is_unchanged = |tree: &Tree| {
            File::open(tree.layer.join("upper")).is_ok_and(|upper| chock_changes::is_unchanged(upper).unwrap_or(false))
        };
        self.trees.iter().all(is_unchanged)
    }
}

fn explain(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}

fn open(opening: Opening) -> io::Result<File> {
    let mut stream = File::from(Streams::Vsock.open(PORT)?);
    stream.write_all(&[opening.to_byte()])?;
    Ok(stream)
}

/// Returns once the host has dealt with what was written.
fn hand_over(mut stream: File) {
    // The host may have closed already. Either way, it has once the read returns.
    _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Write);
    _ = stream.read(&mut [0]);
}

fn open_directory(path: &Path) -> std::result::Result<File, String> {
    File::open(path).map_err(|error| format!("cannot open {} in the guest: {error}", path.display()))
}

fn answer_a_request(trees: &[Tree]) -> io::Result<()> {
    let mut offer = open(Opening::Offer)?;
    // An offer that is lost, as in a reset of the device, is made again.
    if offer.read_exact(&mut [0]).is_ok() {
        _ = match trees.iter().try_for_each(|tree| tree.send(false)) {
            Ok(()) => offer.write_all(SENT),
            Err(error) => offer.write_all(explain(&*error).as_bytes()),
        };
    }
    Ok(())
}

impl Tree<'_> {
    fn send(&self, is_last: bool) -> Sent {
        let (upper, lower) = (open_directory(&self.layer.join("upper"))?, open_directory(self.lower)?);
        let overlay = Overlay { upper: upper.as_fd(), lower: lower.as_fd(), inherited: &[], mounter: Mounter::Root };
        let is_unchanged = chock_changes::is_unchanged(&upper)?;
        let tree = u8::from(self.layer != Path::new(GUEST_LAYER));
        let mut has_renames = overlay.has_renames()?;
        if is_last && has_renames {
            // This can take a while, so the host hears first that the guest is at work.
            drop(open(Opening::Busy)?);
            // On a full disk it fails, and the host then knows not to apply the renames.
            has_renames = overlay.detach_renames(&self.hidden).is_err();
        }
        let stream = open(Opening::Tree { tree, is_last, is_unchanged, has_renames })?;
        if !is_unchanged {
            chock_changes::export(Workspace::Overlay(overlay), &self.hidden, self.max_bytes, &stream)?;
        }
        hand_over(stream);
        Ok(())
    }
}
