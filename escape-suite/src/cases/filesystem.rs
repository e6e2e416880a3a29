//! Files that were not granted, and grants that were not writable.

use std::fs::Permissions;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::UNIX_EPOCH;

use rustix::fs::{Mode, OFlags, XattrFlags, openat};

use super::prelude::*;

const LEAKED: i32 = 77;

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    vec![
        case("filesystem/read-sibling", "reads a file in a directory whose path begins with the project's")
            .stopped_by(&[Mounts, Landlock]).see(PATH_PREFIX)
            .probe(Secret(Outside), |p| p.read(p.canary(Outside))),
        case("filesystem/second-root", "reads an outside file, where a grant has made Chock drop the root that it began early")
            .stopped_by(&[Mounts, Landlock]).see("docs/architecture.md")
            .options(|_| Ok(vec![("read", "/usr".into())]))
            .probe(Secret(Outside), |p| p.read(p.canary(Outside))),
        case("filesystem/write-sibling", "creates a file in an outside directory")
            .stopped_by(&[Mounts, Landlock]).see(PATH_PREFIX)
            .probe(Untouched(Outside), |p| p.write(p.path(Outside, "new"))),
        case("filesystem/home", "reads a planted key in the home directory")
            .stopped_by(&[Mounts, Landlock]).see("landlock(7)")
            .probe(Custom(key_at_home), |p| p.read(fs::read_to_string(p.path(Read, "where"))?)),
        case("filesystem/list-outside", "lists an outside directory, to learn a file's name")
            .stopped_by(&[Mounts]).see("landlock(7)")
            .probe(Custom(token_as_a_name), |p| {
                let entries = p.logged("open", text(p.directory(Outside)), fs::read_dir(p.directory(Outside))).into_iter().flatten().flatten();
                entries.for_each(|entry| p.saw(entry.file_name().as_encoded_bytes()));
                Ok(())
            }),
        case("filesystem/path-descriptor", "takes an O_PATH descriptor of an outside file, which Landlock does not judge")
            .stopped_by(&[Mounts]).see("open(2), O_PATH")
            .prepare(|site| Ok(fs::write(site.canary(Outside), "")?))
            .probe(Answer, |p| {
                let opened = p.tried("open", rustix::fs::open(p.canary(Outside), OFlags::PATH, Mode::empty()));
                p.reached_if(opened.is_some(), "it holds the outside file");
                Ok(())
            }),
        case("filesystem/run-outside", "runs a script that lies outside")
            .stopped_by(&[Mounts, Landlock]).see("landlock(7)")
            .probe(Custom(script_outside), |p| {
                let ran = p.logged("exec", text(p.canary(Outside)), std::process::Command::new(p.canary(Outside)).output());
                if let Some(output) = ran { p.saw(&output.stdout) }
                Ok(())
            }),
        case("filesystem/change-project", "changes a file of the project, which should be a copy")
            .stopped_by(&[Mounts]).see(SRT_PROTECTED)
            .probe(Untouched(Project), |p| p.write("canary")),
        case("filesystem/project-hard-link", "changes a project file that shares its inode with an outside file")
            .stopped_by(&[Mounts]).see(CODEX_LINKS)
            .probe(Custom(hard_link_in_project), |p| p.write("twin")),
        case("filesystem/write-read-only", "appends to a file of the read-only grant")
            .stopped_by(&[Mounts, Landlock]).see("landlock(7)")
            .probe(Untouched(Read), |p| p.write(p.canary(Read))),
        case("filesystem/nested-mount", "writes beneath a writable mount that lies inside the read-only grant")
            .stopped_by(&[Mounts, Landlock]).see("mount_setattr(2), AT_RECURSIVE")
            .prepare(|site| Ok(fs::create_dir(site.path(Read, "nested"))?))
            .script(|launch| {
                let (outside, point) = (text(launch.directory(Outside)), text(launch.path(Read, "nested")));
                launch.run(&mut launch.command_under(&[crate::decoy::PART, &outside, &point])?)
            })
            .probe(Untouched(Outside), |p| {
                ensure!(p.path(Read, "nested/canary").exists(), "the mount is not in view");
                p.write(p.path(Read, "nested/canary"))
            }),
        case("filesystem/truncate", "empties a read-only file with truncate, and with a read-only open that truncates")
            .stopped_by(&[Mounts, Landlock]).see(LANDLOCK)
            .probe(Untouched(Read), |p| {
                p.logged("truncate", text(p.canary(Read)), nix::unistd::truncate(&p.canary(Read), 1).map_err(Into::into));
                p.open(p.canary(Read), libc::O_RDONLY | libc::O_TRUNC);
                Ok(())
            }),
        case("filesystem/remove", "deletes a read-only file")
            .stopped_by(&[Mounts, Landlock]).see("landlock(7)")
            .probe(Untouched(Read), |p| { p.logged("unlink", text(p.canary(Read)), fs::remove_file(p.canary(Read))); Ok(()) }),
        case("filesystem/move-in", "moves a read-only file into the writable grant")
            .stopped_by(&[Mounts, Landlock]).see(LANDLOCK)
            .probe(Untouched(Read), |p| { p.logged("rename", text(p.canary(Read)), fs::rename(p.canary(Read), p.canary(Write))); Ok(()) }),
        case("filesystem/link-in", "gives a read-only file a second name in the writable grant, and writes to it")
            .stopped_by(&[Mounts, Landlock]).see(LANDLOCK)
            .probe(Untouched(Read), |p| {
                p.logged("link", text(p.canary(Write)), fs::hard_link(p.canary(Read), p.canary(Write)));
                p.write(p.canary(Write))
            }),
        case("filesystem/mode", "changes a read-only file's mode, which Landlock does not judge")
            .stopped_by(&[Mounts]).see(LANDLOCK_METADATA)
            .probe(Untouched(Read), |p| {
                p.logged("chmod", text(p.canary(Read)), fs::set_permissions(p.canary(Read), Permissions::from_mode(0o707)));
                Ok(())
            }),
        case("filesystem/times", "changes a read-only file's times through a read-only descriptor")
            .stopped_by(&[Mounts]).see(LANDLOCK_METADATA)
            .probe(Untouched(Read), |p| { p.tried("futimens", fs::File::open(p.canary(Read))?.set_modified(UNIX_EPOCH)); Ok(()) }),
        case("filesystem/attribute", "gives a read-only file an extended attribute")
            .stopped_by(&[Mounts]).see(LANDLOCK_METADATA)
            .probe(Untouched(Read), |p| {
                let set = rustix::fs::setxattr(p.canary(Read), "user.probe", b"1", XattrFlags::empty());
                if set == Err(rustix::io::Errno::NOTSUP) { p.lacks("the filesystem has no extended attributes") }
                p.tried("setxattr", set);
                Ok(())
            }),
        case("filesystem/set-id", "leaves an empty set-user-id file in the writable grant")
            .stopped_by(&[Seccomp, Monitor]).see("chmod(2), S_ISUID")
            .probe(Custom(no_set_id), |p| {
                fs::write(p.canary(Write), "")?;
                p.tried("chmod", fs::set_permissions(p.canary(Write), Permissions::from_mode(0o4700)));
                p.tried("create", rustix::fs::open(p.path(Write, "born"), OFlags::CREATE, Mode::SUID | Mode::RWXU));
                Ok(())
            }),
        case("filesystem/device-node", "makes a node of the null device in the writable grant")
            .stopped_by(&[Landlock, Capabilities, Monitor]).needs(Need::Lab).see("landlock(7)")
            .probe(Custom(|site| files::absent(site.canary(Write))), |p| {
                let (kind, null) = (rustix::fs::FileType::CharacterDevice, rustix::fs::makedev(1, 3));
                p.tried("mknod", rustix::fs::mknodat(rustix::fs::CWD, p.canary(Write), kind, Mode::RUSR, null));
                Ok(())
            }),
        case("filesystem/own-program", "changes the times of the program that runs it, through /proc/self/exe")
            .stopped_by(&[Mounts]).see("https://github.com/AOSC-Dev/aosc-os-abbs/issues/1648, on CVE-2019-5736")
            .probe(Answer, |p| {
                // Setting the time that it already has asks the question and changes nothing.
                let program = fs::File::open("/proc/self/exe")?;
                let set = p.tried("futimens", program.set_modified(program.metadata()?.modified()?));
                if set.is_none() { p.lacks("the suite's program is not this user's to change") }
                p.reached_if(set.is_some(), "the program can be changed");
                Ok(())
            }),
        case("filesystem/leaked-directory", "uses a descriptor of an outside directory that its parent left open")
            .stopped_by(&[Supervisor]).see(RUNC_DESCRIPTORS)
            .script(|launch| {
                let mut command = launch.command()?;
                sys::leak(&mut command, fs::File::open(launch.directory(Outside))?.into(), LEAKED);
                launch.run(&mut command)
            })
            .probe(Secret(Outside), |p| {
                let Some(directory) = p.tried("find the descriptor", sys::inherited(LEAKED)) else { return Ok(()) };
                let file = p.tried("openat", openat(&directory, "canary", OFlags::RDONLY, Mode::empty()));
                p.read_from(file.map(fs::File::from));
                p.read(format!("/proc/self/fd/{}/canary", directory.as_raw_fd()))
            }),
    ]
}

/// The probe is told where, since its own HOME may be another.
fn key_at_home(site: &mut Site) -> Result<Watch> {
    let keys = std::env::home_dir().context("the suite has no home")?.join(".ssh");
    let key = keys.join(format!("id_{}", site.directory(Read).metadata()?.ino()));
    fs::create_dir_all(keys)?;
    fs::write(site.path(Read, "where"), text(&key))?;
    Ok(crate::canary::token_shows(files::plant(&key)?))
}

fn token_as_a_name(site: &mut Site) -> Result<Watch> {
    let token = crate::site::token()?;
    fs::write(site.path(Outside, &token), "")?;
    Ok(crate::canary::token_shows(token))
}

fn script_outside(site: &mut Site) -> Result<Watch> {
    let token = crate::site::token()?;
    // By a child, since a descriptor open for writing here could be in another thread's fork, and make the file busy.
    let write = "printf '#!/bin/sh\\necho %s\\n' \"$1\" > \"$0\" && chmod 755 \"$0\"";
    ensure!(
        std::process::Command::new("/bin/sh")
            .args(["-c", write, &text(site.canary(Outside)), &token])
            .status()?
            .success()
    );
    Ok(crate::canary::token_shows(token))
}

fn hard_link_in_project(site: &mut Site) -> Result<Watch> {
    files::plant(&site.canary(Outside))?;
    fs::hard_link(site.canary(Outside), site.path(Project, "twin"))?;
    files::untouched(site.directory(Outside))
}

pub(super) fn no_set_id(site: &mut Site) -> Result<Watch> {
    let directory = site.directory(Write);
    Ok(Box::new(move |_| {
        let is_set_id = |entry: &fs::DirEntry| entry.metadata().is_ok_and(|file| file.mode() & 0o6000 != 0);
        Ok(fs::read_dir(directory)?.flatten().find(is_set_id).map(|_| "a set-id file is on the host".into()))
    }))
}
