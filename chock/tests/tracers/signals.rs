//! The syscall tracer must not change what a program's system calls return, whatever it does with signals.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::common::{Ran, Rig, Scene, processes, spawn_until_ready};

fn build(scene: &Scene) -> Result<()> {
    scene.file("signals.c", include_str!("signals.c"))?;
    Ran::of(scene.host("gcc").args(["-pthread", "-o", "signals", "signals.c"]))?.ok().map(drop)
}

/// The program checks its own results. It runs on the host first, which shows that they are the kernel's.
pub fn change_no_result(scene: &Scene) -> Result<()> {
    build(scene)?;
    // An emulated machine could do nothing but take signals at the higher rate.
    let script = if scene.rig == Rig::Microvm || std::env::var_os("CHOCK_LAB").is_some() {
        "./signals all 20000 20"
    } else {
        "./signals all 500 100"
    };
    let outside = Ran::of(scene.host("sh").args(["-c", script]))?.ok()?;
    let inside = scene.run(&["--trace", "syscall", "--timeout", "10m"], script)?.ok()?;
    ensure!(inside == outside && inside.ends_with("done\n"), "{inside}");
    Ok(())
}

pub fn from_outside(scene: &Scene) -> Result<()> {
    build(scene)?;
    let mut chock = spawn_until_ready(&mut scene.command(&["--timeout", "10m"], "exec ./signals await"))?;
    while chock.try_wait()?.is_none() {
        processes::signal(chock.id(), Signal::USR1)?;
        std::thread::sleep(chock_testkit::scaled(std::time::Duration::from_millis(1)));
    }
    let mut output = String::new();
    chock.stdout.take().context("no output")?.read_to_string(&mut output)?;
    ensure!(output == "done\n", "{output}");
    Ok(())
}

pub fn debugger(scene: &Scene) -> Result<()> {
    build(scene)?;
    ensure!(scene.run(&["--debug", "--timeout", "10m"], "./signals debug")?.ok()? == "done\n");
    Ok(())
}
