//! Full disks. Each is a small tmpfs in a mount namespace of the test's own thread.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use chock_testkit::{Case, Need, eventually};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};

use crate::common::{NATIVE, Ran, Rig, Scene, on, text};
use crate::{EDIT, chock, exec, is_edited, reset_project, the_edit_is_kept, the_log_is_sound};

const FULL: &str = "No space left on device";

pub fn cases() -> Vec<Case> {
    let (root, as_root) = (&[Rig::Native], &[Need::Root]);
    let with_git = &[Need::Root, Need::Program("git")];
    let cases = [
        on(root, "a_full_disk_under_the_state", as_root, |scene| apart(scene, under_the_state)),
        on(root, "a_full_disk_under_the_log", as_root, |scene| apart(scene, under_the_log)),
        on(root, "a_full_disk_under_the_project", as_root, |scene| apart(scene, under_the_project)),
        on(root, "a_small_apply_needs_no_room_in_the_state", with_git, |scene| apart(scene, a_small_apply)),
        on(root, "a_full_disk_during_the_import_of_commits", with_git, |scene| apart(scene, during_the_import)),
        on(NATIVE, "a_full_scratch_area", &[], a_full_scratch_area),
        crate::common::slow(on(&[Rig::Microvm], "a_full_scratch_area", &[], a_full_scratch_area)),
    ];
    cases.into_iter().flatten().collect()
}

/// Runs the test on a thread whose mounts only its own children see.
pub fn apart(scene: &Scene, test: fn(&Scene) -> Result<()>) -> Result<()> {
    let in_namespace = || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        test(scene)
    };
    std::thread::scope(|scope| scope.spawn(in_namespace).join().unwrap())
}

struct SmallDisk<'a>(&'a Scene, PathBuf);

impl<'a> SmallDisk<'a> {
    fn at(scene: &'a Scene, path: &Path) -> Result<Self> {
        Self::with(scene, path, c"size=2m,mode=700")
    }

    fn with(scene: &'a Scene, path: &Path, options: &CStr) -> Result<Self> {
        fs::create_dir_all(path)?;
        mount("small", path, "tmpfs", MountFlags::empty(), options)?;
        Ok(Self(scene, path.into()))
    }

    fn fill(&self) -> Result<()> {
        let filled = fs::write(self.1.join("filler"), vec![1; 17 << 20]);
        ensure!(filled.is_err_and(|error| error.kind() == std::io::ErrorKind::StorageFull), "the disk did not fill");
        Ok(())
    }

    fn free(&self) -> Result<()> {
        Ok(fs::remove_file(self.1.join("filler"))?)
    }
}

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        _ = chock(self.0, "stop box");
        _ = unmount(&self.1, UnmountFlags::DETACH);
    }
}

/// Makes more records than the rest of the log's last page holds. No call may go on once they cannot be written.
fn the_log_overflows(scene: &Scene) -> Result<()> {
    exec(scene, "for i in $(seq 300); do test -r f0; cat /missing-$i 2>/dev/null || true; done")?
        .failed(125, &[FULL])?;
    eventually("the sandbox has ended", || chock(scene, "ls").is_ok_and(|ran| !ran.stdout.contains("running")))
}

fn it_starts_again(scene: &Scene) -> Result<()> {
    the_log_is_sound(scene)?;
    chock(scene, "start box")?.ok()?;
    chock(scene, "stop box")?.ok()?;
    the_log_is_sound(scene)?;
    ensure!(chock(scene, "log box --json")?.ok()?.contains("mkdir made"), "a record is lost");
    the_edit_is_kept(scene)
}

fn under_the_state(scene: &Scene) -> Result<()> {
    // The state has a copy of the host's /etc, whose size varies.
    let disk = SmallDisk::with(scene, &scene.state, c"size=16m,mode=700")?;
    reset_project(scene)?;
    chock(scene, "start box")?.ok()?;
    exec(scene, EDIT)?.ok()?;
    disk.fill()?;
    scene.run(&["--in-place"], "touch ran")?.failed(125, &[FULL])?;
    the_log_overflows(scene)?;
    disk.fill()?;
    chock(scene, "apply box")?.failed(125, &[FULL])?;
    chock(scene, "start box")?.failed(125, &[FULL])?;
    disk.free()?;
    it_starts_again(scene)?;
    chock(scene, "rm box")?.ok()?;
    let left: Vec<_> = fs::read_dir(scene.state.join("sandboxes"))?.flatten().map(|entry| entry.file_name()).collect();
    ensure!(left.is_empty(), "{left:?} are left");
    Ok(())
}

fn under_the_log(scene: &Scene) -> Result<()> {
    let disk = SmallDisk::at(scene, &scene.top.join("logs"))?;
    reset_project(scene)?;
    chock(scene, &format!("start box --audit {}/box.jsonl", text(&disk.1)))?.ok()?;
    exec(scene, EDIT)?.ok()?;
    disk.fill()?;
    scene.run(&["--in-place", "--audit", text(&disk.1.join("other.jsonl"))], "touch ran")?.failed(125, &[FULL])?;
    the_log_overflows(scene)?;
    disk.free()?;
    it_starts_again(scene)
}

fn under_the_project(scene: &Scene) -> Result<()> {
    let disk = SmallDisk::at(scene, &scene.project)?;
    reset_project(scene)?;
    scene.run(&["--name", "box"], EDIT)?.ok()?;
    disk.fill()?;
    // Room for a part of the changes.
    let filler = fs::File::options().write(true).open(disk.1.join("filler"))?;
    filler.set_len(filler.metadata()?.len() - 5 * 4096)?;
    drop(filler);
    chock(scene, "apply box")?.failed(125, &[FULL])?;
    disk.free()?;
    the_edit_is_kept(scene)
}

/// The changes take most of the disk, so there is no room to store them a second time.
fn a_small_apply(scene: &Scene) -> Result<()> {
    let disk = SmallDisk::with(scene, &scene.state, c"size=16m,mode=700")?;
    scene.in_repository("run box 'echo two >other; git commit -qam two; head -c 9M /dev/urandom >large'")?;
    disk.fill()?;
    scene.script("chock diff box --stat; chock apply box -- other; same $(cat other) two; chock apply box; test -s large; git log chock/box").map(drop)
}

fn during_the_import(scene: &Scene) -> Result<()> {
    let disk = SmallDisk::at(scene, &scene.project)?;
    let work = "head -c 3M /dev/urandom >large; git add large; git commit -qm large; git rm -q large; echo two >other; git commit -qam two";
    scene.in_repository(&format!(
        r#"run box '{work}'; before=$(find . -type f | sort)
        says "nothing was applied" chock apply box
        same "$(find . -type f | sort)" "$before"; same "$(cat other; git status -s)" one"#
    ))?;
    rustix::mount::mount_remount(&disk.1, MountFlags::empty(), "size=16m")?;
    scene
        .script("chock apply box; same $(cat other) two; git fsck --strict; git cat-file -e chock/box~:large")
        .map(drop)
}

fn a_full_scratch_area(scene: &Scene) -> Result<()> {
    reset_project(scene)?;
    let script = format!("{EDIT}; for i in 1 2 3 4; do head -c 10M /dev/zero >/tmp/$i || exit 1; done");
    Ran::of(&mut scene.command(&["--name", "box", "--disk", "32m"], &script))?.failed(1, &[FULL, "`--disk`"])?;
    ensure!(!is_edited(scene)? && chock(scene, "verify box")?.status == 0);
    the_edit_is_kept(scene)
}
