//! After random work on a random project, applying the changes, or their patch, reproduces the sandbox's tree.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use chock_changes::{Choice, Hidden, Medium, Moment, Mounter, Overlay, RelativePath, Workspace, export, receive};
use chock_testkit::{Case, Need};
use rustix::mount::MountFlags;

use crate::scene::{MAX_BYTES, Scene, patch, shell, snapshot};

const SEEDS: u64 = 25;
const WORKER: &str = "work-in-overlay";
const NAMES: [&[u8]; 9] =
    [b"a", b"b", b"c", b"a.b", b"with space", b"-dash ", b"q\"\\\t\n", b"\xff\x1b[1m", "é\u{202e}".as_bytes()];

pub fn cases() -> Vec<Case> {
    let case = |name: &str, mounter| {
        let body = move || (0..SEEDS).try_for_each(|seed| check(seed, mounter).with_context(|| format!("seed {seed}")));
        Case::new(format!("random::{name}"), body).needs([Need::Program("git")])
    };
    vec![
        case("real_copy", None),
        case("overlay_of_a_user", Some(Mounter::User)).needs([Need::Program("unshare")]),
        case("overlay_of_root", Some(Mounter::Root)).needs([Need::Program("unshare"), Need::Root]),
    ]
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    fn content(&mut self) -> Vec<u8> {
        const PIECES: [&[u8]; 8] = [b"one\n", b"two\n", b"three\r\n", b"\n", b"-- a\n", b"\\ b\n", b"\xff\r", b"end"];
        let mut content: Vec<u8> = (0..self.below(30)).flat_map(|_| PIECES[self.below(8)]).copied().collect();
        content.extend((self.below(6) == 0).then_some(0));
        content
    }

    /// Does `count` things. Some make no sense, such as moving a directory into itself, and fail.
    fn work(&mut self, root: &Path, count: usize, may_remove: bool) -> Result<()> {
        for _ in 0..count {
            let tree = snapshot(root)?;
            let mut pick = |is_wanted: fn(&str) -> bool| {
                let wanted: Vec<_> =
                    tree.iter().filter(|(_, it)| is_wanted(it)).map(|(path, _)| root.join(path)).collect();
                wanted.get(self.below(wanted.len() + 1)).cloned()
            };
            let (any, file) = (pick(|_| true), pick(|it| it.starts_with("file")));
            let (directory, moved) = (pick(|it| it == "directory"), pick(|it| it == "directory"));
            let fresh = directory.unwrap_or(root.to_owned()).join(OsStr::from_bytes(NAMES[self.below(NAMES.len())]));
            let remove = |path: &Path| fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            let _ = match (self.below(if may_remove { 15 } else { 7 }), any, file, moved) {
                (0 | 1, ..) => fs::create_dir(fresh),
                (2..=4, ..) if !fresh.is_symlink() => fs::write(fresh, self.content()),
                (5, ..) => symlink(["nowhere", "/nowhere at all"][self.below(2)], fresh),
                (6, _, Some(file), _) => {
                    fs::set_permissions(file, fs::Permissions::from_mode([0o644, 0o755][self.below(2)]))
                }
                (7, _, Some(file), _) => fs::write(&file, [self.content(), fs::read(&file)?, self.content()].concat()),
                (8, Some(any), ..) => remove(&any),
                (9, Some(any), ..) | (10 | 11, _, _, Some(any)) => fs::rename(any, fresh),
                (12, Some(any), ..) => remove(&any).and_then(|()| fs::create_dir(any)),
                (13, Some(any), ..) => remove(&any).and_then(|()| fs::write(any, self.content())),
                (14, Some(any), ..) => remove(&any).and_then(|()| symlink("nowhere", any)),
                _ => Ok(()),
            };
        }
        Ok(())
    }
}

/// The test runs itself in new namespaces to mount the overlay. It prints the tree before and after its work.
pub fn work_if_asked() -> Option<ExitCode> {
    let [_, worker, option, seed] = std::env::args().collect::<Vec<_>>().try_into().ok()?;
    let work = || -> Result<()> {
        let options = std::ffi::CString::new(format!(
            "lowerdir=project,upperdir=upper,workdir=work,index=off,metacopy=off,{option}"
        ))?;
        rustix::mount::mount("overlay", "copy", "overlay", MountFlags::empty(), &*options)?;
        println!("{:?}", snapshot("copy".as_ref())?);
        Random(seed.parse()?).work("copy".as_ref(), 25, true)?;
        println!("{:?}", snapshot("copy".as_ref())?);
        // Otherwise the last unmount would write out the whole filesystem.
        Ok(fs::remove_dir_all("work/work/incompat")?)
    };
    (worker == WORKER)
        .then(|| work().map_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn work(scene: &Scene, seed: u64, mounter: Option<Mounter>) -> Result<(String, String)> {
    let Some(mounter) = mounter else {
        let copy = scene.top.join("copy");
        let before = format!("{:?}", snapshot(&copy)?);
        Random(seed).work(&copy, 25, true)?;
        return Ok((before, format!("{:?}", snapshot(&copy)?)));
    };
    let (flags, option) =
        if mounter == Mounter::Root { ("-m", "redirect_dir=on,volatile") } else { ("-Urm", "userxattr,volatile") };
    let mut command = Command::new("unshare");
    command.arg(flags).arg(std::env::current_exe()?).args([WORKER, option, &seed.to_string()]).current_dir(&scene.top);
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let trees = String::from_utf8(output.stdout)?;
    let (before, after) = trees.trim_end().split_once('\n').context("no trees")?;
    Ok((before.to_owned(), after.to_owned()))
}

fn check(seed: u64, mounter: Option<Mounter>) -> Result<()> {
    // In memory, since an apply waits for the disk. Older kernels keep an overlay's marks only on a disk.
    let mut scene = Scene::empty_in(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?)?;
    let layer = tempfile::tempdir()?;
    Random(seed).work(&scene.project.root, 40, false)?;
    for name in ["upper", "work"] {
        fs::create_dir(layer.path().join(name))?;
        symlink(layer.path().join(name), scene.top.join(name))?;
    }
    if mounter.is_none() {
        scene.start()?;
    }
    scene.project.started = Moment::now();
    scene.list_project()?;
    let [upper, lower, copy, records] = ["upper", "project", "copy", "store"].map(|name| scene.open(name));
    let (upper, lower, copy, records) = (upper?, lower?, copy?, records?);
    let overlay =
        mounter.map(|mounter| Overlay { upper: upper.as_fd(), lower: lower.as_fd(), inherited: &[], mounter });
    let workspace =
        overlay.map_or(Workspace::Copy { root: copy.as_fd(), records: records.as_fd() }, Workspace::Overlay);
    // The second round builds on a project that the first one changed.
    for round in 1..=2 {
        let project = format!("{:?}", snapshot(&scene.project.root)?);
        let (before, after) = work(&scene, seed + 1000 * round, mounter)?;
        agree(&before, &project).with_context(|| format!("the start of round {round}"))?;
        let mut stream = Vec::new();
        export(workspace, &Hidden::default(), MAX_BYTES, &mut stream)?;
        receive(&scene.top.join("store"), stream.as_slice(), MAX_BYTES)?;
        overlay.map_or(Ok(()), |overlay| overlay.detach_renames(&Hidden::default()))?;

        let mut store = scene.store()?;
        let review = store.review(false)?;
        fs::write(scene.top.join("patch"), patch(&store, &review, Medium::Pipe)?)?;
        // A patch has no word for an empty directory.
        shell(&scene.top, "rm -rf patched; cp -a project patched; find patched -mindepth 1 -type d -empty -delete")?;
        shell(&scene.top.join("patched"), "git apply --allow-empty --whitespace=nowarn ../patch")?;

        // Some changes first, by name, then the rest. Links that leave the project need naming anyway.
        let named: Vec<RelativePath> = review
            .changes()
            .filter(|it| it.new == chock_changes::State::Absent)
            .step_by(2)
            .map(|it| it.path.clone())
            .collect();
        if !named.is_empty() {
            store.apply(&review, Choice { paths: &named, ..Choice::default() })?;
        }
        store.capture(workspace, MAX_BYTES)?;
        let review = store.review(false)?;
        let named: Vec<_> = review.changes().map(|change| change.path.clone()).collect();
        store.apply(&review, Choice { paths: &named, ..Choice::default() })?;
        let applied = snapshot(&scene.project.root)?;
        agree(&format!("{applied:?}"), &after).with_context(|| format!("the apply of round {round}"))?;
        ensure!(!store.review(false)?.has_pending(), "changes are left after round {round}");

        let files = |tree: std::collections::BTreeMap<PathBuf, String>| {
            tree.into_iter().filter(|(_, it)| it != "directory").collect::<Vec<_>>()
        };
        let (patched, applied) = (files(snapshot(&scene.top.join("patched"))?), files(applied));
        agree(&format!("{patched:?}"), &format!("{applied:?}"))
            .with_context(|| format!("the patch of round {round}"))?;
    }
    Ok(())
}

fn agree(found: &str, expected: &str) -> Result<()> {
    let only_in =
        |one: &str, other: &str| one.split(", ").filter(|entry| !other.contains(entry)).collect::<Vec<_>>().join(", ");
    ensure!(found == expected, "has {} and lacks {}", only_in(found, expected), only_in(expected, found));
    Ok(())
}
