//! A bad day: killed processes, full disks, closed pipes and races. The project stays whole, and nothing is lost.
//!
//! A kill test starts an operation, waits for a random part of the time that it takes, and sends `SIGKILL` to one
//! random process of the command or its sandbox. A power cut copies the image of a mounted ext4 at a random point of a
//! run, stop, apply, undo, checkpoint or restore, so the copy lacks whatever was not flushed.
//!
//! The seed fixes the choices, but not the machine's timing, so a failure names its round, its victim and the moment.

#[path = "../common/mod.rs"]
mod common;
mod full;
mod kill;
mod power;
mod races;
mod victims;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use common::{Ran, Scene};

const FILES: usize = 20;
/// Changes every file, and leaves the changes on the disk.
const EDIT: &str =
    "for f in f*; do echo new >$f; done; mkdir made; echo new >made/file; rm gone; sync f* made/file made .";

fn main() -> ExitCode {
    common::image::run([kill::cases(), full::cases(), power::cases(), races::cases()])
}

fn chock(scene: &Scene, arguments: &str) -> Result<Ran> {
    Ran::of(&mut scene.chock(&arguments.split(' ').collect::<Vec<_>>()))
}

fn exec(scene: &Scene, script: &str) -> Result<Ran> {
    Ran::of(&mut scene.chock(&["exec", "box", "--", "sh", "-ec", script]))
}

/// Puts the project as it is before [`EDIT`].
fn reset_project(scene: &Scene) -> Result<()> {
    _ = std::fs::remove_dir_all(scene.project.join("made"));
    (0..FILES)
        .map(|number| format!("f{number}"))
        .chain(["gone".into()])
        .try_for_each(|name| scene.file(name, "old\n").map(drop))
}

/// Whether the project has all of [`EDIT`]. It is an error if it has only a part, or anything else.
fn is_edited(scene: &Scene) -> Result<bool> {
    let read = |name: &str| std::fs::read_to_string(scene.project.join(name)).ok();
    let is_edited = read("gone").is_none();
    let (content, odd_one) = if is_edited { ("new\n", "made/file") } else { ("old\n", "gone") };
    let mut names = (0..FILES).map(|number| format!("f{number}")).chain([odd_one.into()]);
    let entries: Vec<_> = std::fs::read_dir(&scene.project)?.flatten().map(|entry| entry.file_name()).collect();
    ensure!(
        entries.len() == FILES + 1 && names.all(|name| read(&name).as_deref() == Some(content)),
        "the project is not whole: {entries:?}"
    );
    Ok(is_edited)
}

/// The project is as it was, and sandbox `box` still has all of [`EDIT`] for it.
fn the_edit_is_kept(scene: &Scene) -> Result<()> {
    ensure!(!is_edited(scene)?, "the project changed without an apply");
    let applied = chock(scene, "apply box")?;
    ensure!(applied.status == 0 && is_edited(scene)?, "the changes are lost: {applied:#?}");
    Ok(())
}

/// The log of `box` may be unsealed, but no more than that.
fn the_log_is_sound(scene: &Scene) -> Result<()> {
    let verdict = chock(scene, "verify box")?;
    ensure!([0, 2].contains(&verdict.status), "{verdict:#?}");
    Ok(())
}
