//! What a running guest costs: its checkpoints and its shared files.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use chock_bench::{Bench, Comparison, Contestant, Place, Project, Staying, is_trial, run_to_end};

const CHANGE: &str = "dd if=/dev/urandom of=/dev/null bs=10M count=1 iflag=fullblock status=none";
/// As between an agent's calls, and longer than the guest trusts what it knows of a directory that is not watched.
const CACHE_TIME: Duration = Duration::from_millis(1100);
const SOURCES: usize = 20;

fn start(project: Project) -> Result<Rc<Staying>> {
    Staying::start(project, &["--driver", "microvm", "--memory", if is_trial() { "384m" } else { "1g" }]).map(Rc::new)
}

fn main() -> Result<()> {
    let mut bench = Bench::from_arguments();
    checkpoints(&mut bench)?;
    files(&mut bench)
}

/// Sets up once, for the first comparison that asks.
fn shared(slot: &mut Option<Rc<Staying>>, set_up: impl FnOnce() -> Result<Rc<Staying>>) -> Result<Rc<Staying>> {
    let guest = slot.take().map_or_else(set_up, Ok)?;
    Ok(Rc::clone(slot.insert(guest)))
}

fn checkpoints(bench: &mut Bench) -> Result<()> {
    let mut slot = None;
    let mut guest = || {
        shared(&mut slot, || {
            let guest = start(Project::new()?)?;
            guest.run(CHANGE)?;
            guest.chock("checkpoint", &["base"]).map(|_| guest)
        })
    };
    let memory = || vec![1u8; if is_trial() { 16 << 20 } else { 1 << 30 }];
    bench.compare("checkpoint/save", Place::Guest, || {
        let (guest, memory) = (guest()?, memory());
        let path = guest.0.state.join("copy");
        let copy = Contestant::self_timed("writing all of its memory", move || {
            let (began, mut file) = (Instant::now(), File::create(&path)?);
            file.write_all(&memory)?;
            file.sync_data()?;
            let time = began.elapsed();
            fs::remove_file(&path)?;
            Ok(time)
        });
        let save = Contestant::self_timed("chock checkpoint, after 10 MiB changed", move || {
            guest.run(CHANGE)?;
            let time = guest.chock("checkpoint", &["next"])?;
            guest.chock("checkpoint", &["next", "--remove"]).map(|_| time)
        });
        Ok(Comparison::new(save).beside(copy.target(0.1)))
    })?;
    bench.compare("checkpoint/restore", Place::Guest, || {
        let guest = guest()?;
        let path = guest.0.state.join("copy");
        fs::write(&path, memory())?;
        let copy = Contestant::self_timed("reading all of its memory", move || {
            let (began, mut memory) = (Instant::now(), Vec::new());
            Ok(File::open(&path)?.read_to_end(&mut memory).map(|_| began.elapsed())?)
        });
        let restore = Contestant::self_timed("chock restore, after 10 MiB changed", move || {
            guest.run(CHANGE)?;
            guest.chock("restore", &["base"])
        });
        Ok(Comparison::new(restore).beside(copy.target(0.1)))
    })
}

/// A checkout with a small program in it, and a copy of that in /tmp, which is on the guest's own disk.
fn checkout() -> Result<Rc<Staying>> {
    let project = Project::new()?;
    for number in 0..if is_trial() { 20 } else { 20_000 } {
        let directory = project.path.join(format!("tree/{}", number / 100));
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(number.to_string()), "content\n")?;
    }
    let mut main = String::from("#include <stdio.h>\n");
    for number in 0..SOURCES {
        let function =
            format!("int f{number}(char *s) {{ int h = {number}; while (*s) h = h * 31 + *s++; return h; }}\n");
        fs::write(project.path.join(format!("f{number}.h")), function)?;
        main += &format!("#include \"f{number}.h\"\n");
    }
    fs::write(project.path.join("main.c"), main + "int main(int n, char **a) { return printf(\"%d\", f1(*a)); }\n")?;
    let commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm All";
    run_to_end(Command::new("sh").args(["-c", commit]).current_dir(&project.path))?;
    let guest = start(project)?;
    // Git reads every file again until its index has this user's ids, and is newer than they are.
    guest.run("git clone -q . /tmp/own && sleep 1 && git status && git -C /tmp/own status").map(|_| guest)
}

fn files(bench: &mut Bench) -> Result<()> {
    let mut slot = None;
    for (name, work, is_edited) in [
        ("files/git_status", "git status", false),
        ("files/compile", "gcc -O2 -c main.c", false),
        ("files/git_status_after_edit", "git status", true),
    ] {
        bench.compare(name, Place::Guest, || {
            let guest = shared(&mut slot, checkout)?;
            let [share, own] = [("the share", "."), ("the guest's own disk", "/tmp/own")].map(|(place, directory)| {
                let guest = Rc::clone(&guest);
                Contestant::self_timed(format!("{work} on {place}"), move || {
                    if is_edited && directory == "." {
                        let saved = guest.0.path.join("saved");
                        fs::write(&saved, "edited\n")?;
                        fs::rename(saved, guest.0.path.join("tree/0/0"))?;
                    }
                    guest.run(&format!("cd {directory} && {work}"))
                })
            });
            let pause = if is_trial() { Duration::ZERO } else { CACHE_TIME };
            Ok(Comparison::new(share).beside(own.target(1.3)).pausing(pause))
        })?;
    }
    Ok(())
}
