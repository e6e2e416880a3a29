//! What a call finds around it, and what it leaves behind, on every driver.

mod common;

use std::fs;
use std::io::{Read, Write};
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use chock_testkit::{Need, eventually};
use common::persistent::{NAME, Persistent};
use common::{EVERY_RIG, NATIVE, Ran, Rig, Scene, on, processes, spawn_until_ready, text};
use rustix::process::Signal;

const AND_THE_LAB: &[Rig] = &[Rig::Native, Rig::User, Rig::Lab, Rig::Microvm];

/// A script, and what it must print.
const INSIDE: &[(&str, &str)] = &[
    ("grep -E '^(Cap|NoNewPrivs|Seccomp:|SigBlk|SigIgn)' /proc/self/status | cut -f2 | tr -d '0\\n'", "12"),
    ("[ $(id -u) != 0 ] && id -un && cat /proc/sys/kernel/hostname", "chock\nchock\n"),
    ("echo $$; cat /proc/1/comm; cat /proc/1/environ 2>&- || echo closed", "2\nchock\nclosed\n"),
    ("ls /proc/$$/fd; :", "0\n1\n2\n"),
    ("env | grep -c CHOCK_HOME; echo $GIVEN", "0\nvalue\n"),
    ("cut -d: -f3 /proc/self/cgroup | sort -u", "/\n"),
    ("tail -n +3 /proc/net/dev | grep -c lo:; grep -q 127.0.0.1 /proc/net/fib_trie && echo up", "1\nup\n"),
    ("for d in / /usr /etc /dev; do touch $d/new 2>&1 | grep -c Read-only; done", "1\n1\n1\n1\n"),
    (
        "for f in /etc/shadow /etc/ssh /etc/machine-id /sys/class /dev/kvm /dev/kmsg; do [ -e $f ] && echo $f; done; :",
        "",
    ),
    ("cat /proc/kallsyms /proc/cmdline /proc/keys 2>&- | wc -c", "0\n"),
    // The mounts allow this write, so only Landlock stands in its way.
    ("(echo name > /proc/self/comm) 2>&1 | grep -c 'Permission denied'", "1\n"),
    ("for d in /tmp /var/tmp /dev/shm $HOME; do echo $d > $d/new; done; echo out > /dev/stdout", "out\n"),
    ("p=$(true & echo $!); while [ -e /proc/$p ]; do sleep 0.1; done; echo reaped", "reaped\n"),
];

fn a_call_finds_only_what_was_granted(scene: &Scene) -> Result<()> {
    scene.file("kept", "before\n")?;
    scene.file("../outside", "canary")?;
    let (readable, single) = (scene.file("../readable/file", "read\n")?, scene.file("../single", "single\n")?);
    let writable = scene.directory(scene.top.join("writable"))?;
    let (readable, single) = (readable.canonicalize()?, single.canonicalize()?);
    let read = readable.parent().context("no parent")?;
    let sandbox = scene.start(&[
        "--read",
        text(read),
        "--read",
        text(&single),
        "--write",
        text(&writable),
        "--env",
        "GIVEN=value",
    ])?;
    for (script, expected) in INSIDE {
        // A guest's PID 1 has the name that the kernel gave it.
        let printed = sandbox.run(script)?.ok()?.replace("\ninit\n", "\nchock\n");
        ensure!(printed == *expected, "{script} printed {printed:?}");
    }

    let copy = sandbox.run("echo after >> kept; cat kept; rm kept; echo new > made")?.ok()?;
    ensure!(
        copy == "before\nafter\n"
            && fs::read(scene.project.join("kept"))? == b"before\n"
            && !scene.project.join("made").exists()
    );
    sandbox.run("cat ../outside")?.failed(1, &["No such file"])?;
    ensure!(sandbox.run("cat ../readable/file ../single")?.ok()? == "read\nsingle\n");
    sandbox.run("echo x > ../readable/file || echo x > ../single || chmod 777 ../single")?.failed(1, &["Read-only"])?;
    sandbox.run("echo live > ../writable/file; chmod u+s ../writable/file")?.failed(1, &["not permitted"])?;
    ensure!(fs::read(writable.join("file"))? == b"live\n");

    statuses(scene, &sandbox)?;
    streams(scene, &sandbox)?;
    let enforced = &scene.log()?[0]["enforced"];
    ensure!(enforced["landlock"]["abi"].as_u64() >= Some(3) && enforced["uid"] != 0, "{enforced}");
    Ok(())
}

fn statuses(scene: &Scene, sandbox: &Persistent<'_>) -> Result<()> {
    let exec = |command: &[&str]| Ran::of(&mut scene.chock(&[&["exec", NAME, "--"], command].concat()));
    sandbox.run("echo said >&2; exit 7")?.failed(7, &["said"])?;
    sandbox.run("kill -TERM $$")?.failed(143, &[])?;
    exec(&["no-such-program"])?.failed(127, &["no-such-program", "not found"])?;
    exec(&["/etc/passwd"])?.failed(126, &["Permission denied"])?;
    exec(&["unshare", "--user", "true"])?.failed(159, &["the filter killed unshare at the system call unshare"])?;
    let named = scene.log()?.into_iter().any(|record| record["kind"] == "syscall" && record["syscall"] == "unshare");
    ensure!(named, "the log does not name the forbidden call");
    Ok(())
}

fn streams(scene: &Scene, sandbox: &Persistent<'_>) -> Result<()> {
    // The first line arrives while the command waits for its input.
    let mut cat = spawn_until_ready(&mut sandbox.command("echo ready; cat"))?;
    let sent: Vec<u8> =
        (0..if scene.rig == Rig::Native { 40_000_000 } else { 1_500_000 }).map(|n: u32| n.to_le_bytes()[1]).collect();
    let (mut input, mut received) = (cat.stdin.take().context("no input")?, Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| input.write_all(&sent).map(|()| drop(input)));
        cat.stdout.take().context("no output")?.read_to_end(&mut received).context("cannot read")
    })?;
    ensure!(cat.wait()?.success() && received == sent, "{} of {} bytes came back", received.len(), sent.len());

    let mut endless = spawn_until_ready(&mut sandbox.command("exec yes"))?;
    endless.stdout = None;
    Ran::from(endless.wait_with_output()?).failed(141, &[])?;
    Ok(())
}

fn every_namespace_is_new(scene: &Scene) -> Result<()> {
    let list = "cd /proc/self/ns && readlink user mnt pid ipc uts cgroup net";
    let (outside, inside) = (Ran::of(scene.host("sh").args(["-c", list]))?.ok()?, scene.run(&[], list)?.ok()?);
    ensure!(
        inside.lines().count() == 7 && inside.lines().all(|namespace| !outside.contains(namespace)),
        "{inside}{outside}"
    );
    Ok(())
}

fn output_that_cannot_be_written_is_an_error(scene: &Scene) -> Result<()> {
    let full = fs::File::options().write(true).open("/dev/full")?;
    Ran::of(scene.command(&[], "echo lost").stdout(full))?.failed(125, &["cannot pass on the call's output"]).map(drop)
}

fn ten_thousand_grants_work(scene: &Scene) -> Result<()> {
    let mut policy = String::from("read = [\n");
    for number in 0..10_000 {
        scene.file(format!("../grants/{number}/file"), "x")?;
        policy += &format!("\"grants/{number}\",\n");
    }
    scene.file("../grants/not-granted/file", "x")?;
    let policy = scene.file("../many.toml", policy + "]\n")?;
    // With far fewer descriptors than grants.
    let script = format!(
        "ulimit -n 256; exec {} run --policy {} -- sh -c 'cat ../grants/*/file | wc -c'",
        text(&scene.executable),
        text(&policy)
    );
    ensure!(Ran::of(scene.host("sh").args(["-c", &script]))?.ok()? == "10000\n");
    Ok(())
}

/// The canaries are in a mount namespace of the test's own, so the host's /usr is not touched.
fn root_reads_no_root_only_system_file(scene: &Scene) -> Result<()> {
    let plant =
        "mount -t tmpfs canaries /usr/src && echo open > /usr/src/open && (umask 027; echo closed > /usr/src/closed)";
    let script = format!("{plant} && exec \"$@\"");
    let chock = scene.command(&[], "cat /usr/src/open /usr/src/closed");
    let mut command = scene.host("unshare");
    let ran =
        Ran::of(command.args(["--mount", "sh", "-c", &script, "sh"]).arg(chock.get_program()).args(chock.get_args()))?;
    ensure!(ran.failed(1, &["Permission denied"])?.stdout == "open\n");
    Ok(())
}

/// A grant of /usr is not what the keeper has guessed, so it builds a second root.
fn a_root_begun_early_has_the_same_mounts(scene: &Scene) -> Result<()> {
    // Under root a grant has its owner mapped.
    let list = "cut -d' ' -f5,6 /proc/self/mountinfo | sed s/,idmapped// | sort -u";
    let (guessed, second) = (scene.run(&[], list)?.ok()?, scene.run(&["--read", "/usr"], list)?.ok()?);
    ensure!(guessed == second && guessed.contains("\n/usr ro,"), "{guessed}\n{second}");
    Ok(())
}

/// systemd shares every mount, so that one made in a copy of the namespace appears in the original too.
fn no_mount_passes_between_a_sharing_host_and_the_sandbox(scene: &Scene) -> Result<()> {
    let script = r#"mount --make-rshared / && before=$(cat /proc/self/mountinfo) && "$0" start box || exit
        [ "$before" = "$(cat /proc/self/mountinfo)" ] || echo the host has new mounts
        mount -t tmpfs canaries /usr/src && touch /usr/src/later && "$0" exec box -- find /usr/src -name later
        "$0" rm --force box"#;
    let ran = Ran::of(scene.host("unshare").args(["--mount", "sh", "-c", script, text(&scene.executable)]))?.ok()?;
    ensure!(ran.is_empty(), "{ran}");
    Ok(())
}

fn nothing_outlives_a_killed_chock(scene: &Scene) -> Result<()> {
    let mut chock = spawn_until_ready(&mut scene.command(&[], "setsid sleep 600 & echo ready; sleep 600"))?;
    let family = processes::descendants(chock.id());
    ensure!(family.len() >= 3, "{family:?}");
    let groups: String =
        family.iter().filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()).collect();
    chock.kill()?;
    chock.wait()?;
    eventually("the sandbox's processes are gone", || !family.iter().any(|pid| processes::is_alive(*pid)))?;
    for (controller, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        let directory = format!("/sys/fs/cgroup/{controller}{group}");
        ensure!(!group.contains("/chock-") || !fs::exists(&directory)?, "{directory} is left");
    }
    Ok(())
}

fn nothing_outlives_the_command(scene: &Scene) -> Result<()> {
    let mut chock = spawn_until_ready(&mut scene.command(&[], "setsid sleep 600 & echo ready; read line"))?;
    let family = processes::descendants(chock.id());
    chock.stdin = None;
    chock.wait()?;
    ensure!(family.len() >= 6 && !family.iter().any(|pid| processes::is_alive(*pid)), "{family:?}");
    Ok(())
}

fn a_killed_keeper_or_monitor_ends_the_call(scene: &Scene) -> Result<()> {
    let chock = spawn_until_ready(&mut scene.command(&[], "echo ready; sleep 600"))?;
    processes::signal(processes::outer_init(chock.id())?, Signal::KILL)?;
    Ran::from(chock.wait_with_output()?).failed(125, &["ended unexpectedly"])?;
    let log = scene.log()?;
    ensure!(log.iter().any(|record| record["kind"] == "exit" && record["status"] == 125), "{log:?}");
    Ok(())
}

fn a_closed_standard_input_is_an_empty_one(scene: &Scene) -> Result<()> {
    let script = format!("exec {} run -- wc -c <&-", text(&scene.executable));
    ensure!(Ran::of(scene.host("sh").args(["-c", &script]).stdin(Stdio::null()))?.ok()? == "0\n");
    Ok(())
}

fn main() -> ExitCode {
    let as_root = &[Need::Root, Need::Program("unshare")];
    let cases = [
        on(
            AND_THE_LAB,
            "a_call_finds_only_what_was_granted",
            &[Need::Program("unshare")],
            a_call_finds_only_what_was_granted,
        ),
        on(NATIVE, "every_namespace_is_new", &[], every_namespace_is_new),
        on(&[Rig::Native], "output_that_cannot_be_written_is_an_error", &[], output_that_cannot_be_written_is_an_error),
        on(&[Rig::Native], "a_closed_standard_input_is_an_empty_one", &[], a_closed_standard_input_is_an_empty_one),
        on(NATIVE, "ten_thousand_grants_work", &[], ten_thousand_grants_work),
        on(
            &[Rig::Native, Rig::Microvm],
            "root_reads_no_root_only_system_file",
            as_root,
            root_reads_no_root_only_system_file,
        ),
        on(NATIVE, "a_root_begun_early_has_the_same_mounts", &[], a_root_begun_early_has_the_same_mounts),
        on(
            &[Rig::Native],
            "no_mount_passes_between_a_sharing_host_and_the_sandbox",
            as_root,
            no_mount_passes_between_a_sharing_host_and_the_sandbox,
        ),
        on(AND_THE_LAB, "nothing_outlives_a_killed_chock", &[], nothing_outlives_a_killed_chock),
        on(NATIVE, "nothing_outlives_the_command", &[], nothing_outlives_the_command),
        on(EVERY_RIG, "a_killed_keeper_or_monitor_ends_the_call", &[], a_killed_keeper_or_monitor_ends_the_call),
    ];
    chock_testkit::run(cases.into_iter().flatten())
}
