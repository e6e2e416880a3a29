//! Chock under the conditions of a container, which bubblewrap sets up: it works, or it says why not.

mod common;

use std::fs::File;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use chock_testkit::Need;
use common::{Ran, Rig, Scene, on, text};
use nix::libc;

const BWRAP: Need = Need::Program("bwrap");
/// Docker's default capabilities.
const USUAL: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE NET_RAW SYS_CHROOT \
    MKNOD AUDIT_WRITE SETFCAP";
const ORDINARY: &str = "--unshare-user --uid 1000 --gid 1000";

const LOAD: u16 = 0x20;
const IF_EQUAL: u16 = 0x15;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

fn number(call: libc::c_long) -> u32 {
    call.try_into().unwrap()
}

fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

/// A filter like a container engine's: no new user namespace, and no `clone3`, whose flags it cannot read.
fn refusing_user_namespaces() -> Vec<u8> {
    assemble(&[
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 1, number(libc::SYS_clone3)),
        (RETURN, 0, 0, fail(libc::ENOSYS)),
        (IF_EQUAL, 1, 0, number(libc::SYS_clone)),
        (IF_EQUAL, 0, 3, number(libc::SYS_unshare)),
        (LOAD, 0, 0, 16),
        (IF_ANY_BIT, 0, 1, libc::CLONE_NEWUSER.cast_unsigned()),
        (RETURN, 0, 0, fail(libc::EPERM)),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
    ])
}

/// As a kernel on which a system call fails so whenever one of its arguments has any of those bits.
fn refusing(call: libc::c_long, argument: u32, bits: impl Into<u64>, errno: i32) -> Vec<u8> {
    assemble(&[
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 3, number(call)),
        (LOAD, 0, 0, 16 + 8 * argument),
        (IF_ANY_BIT, 0, 1, bits.into().try_into().unwrap()),
        (RETURN, 0, 0, fail(errno)),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
    ])
}

/// Runs a script of the host's, with all that it starts, under a filter.
fn script_under(scene: &Scene, filter: &[u8], script: &str) -> Result<()> {
    let filter = scene.file(scene.top.join("filter"), filter)?;
    scene
        .script_through(&["sh", "-c", r#"exec bwrap --dev-bind / / --seccomp 3 "$@" 3<"$0""#, text(&filter)], script)
        .map(drop)
}

fn assemble(program: &[(u16, u8, u8, u32)]) -> Vec<u8> {
    program
        .iter()
        .flat_map(|(code, yes, no, value)| [&code.to_ne_bytes()[..], &[*yes, *no], &value.to_ne_bytes()].concat())
        .collect()
}

/// Runs chock in a container with these options of bubblewrap's. `--seccomp 0` takes the filter above.
fn contained(scene: &Scene, options: &str, arguments: &[&str]) -> Result<Ran> {
    under_filter(scene, &refusing_user_namespaces(), options, arguments)
}

fn under_filter(scene: &Scene, filter: &[u8], options: &str, arguments: &[&str]) -> Result<Ran> {
    let filter = scene.file(scene.top.join("filter"), filter)?;
    let mut command = scene.host("bwrap");
    command.args("--bind / / --dev /dev --unshare-net --die-with-parent".split(' ')).args(options.split_whitespace());
    command.env("container", "test").stdin(File::open(filter)?);
    Ran::of(command.arg(text(&scene.executable)).args(arguments))
}

fn run(scene: &Scene, options: &str) -> Result<Ran> {
    contained(scene, options, &["run", "--", "sh", "-c", "echo ran > proof && cat proof"])
}

fn works(scene: &Scene, options: &str) -> Result<()> {
    ensure!(run(scene, options)?.ok()? == "ran\n" && !scene.project.join("proof").exists());
    Ok(())
}

/// The command does not run, and `doctor` names the `fix`.
fn is_refused(scene: &Scene, options: &str, reason: &[&str], fix: &str) -> Result<()> {
    ensure!(run(scene, options)?.failed(125, reason)?.stdout.is_empty());
    let advice = contained(scene, options, &["doctor"])?.failed(1, &[])?.stdout;
    ensure!(advice.contains(fix), "{advice}");
    Ok(())
}

fn capabilities(names: &str) -> String {
    names.split_whitespace().fold("--cap-drop ALL".into(), |options, name| format!("{options} --cap-add CAP_{name}"))
}

fn an_ordinary_user_needs_nothing(scene: &Scene) -> Result<()> {
    works(scene, ORDINARY)
}

fn a_masked_proc_is_named(scene: &Scene) -> Result<()> {
    let masked = format!("{ORDINARY} --unshare-pid --proc /proc --ro-bind /dev/null /proc/cmdline");
    is_refused(scene, &masked, &["masks parts of /proc"], "systempaths=unconfined")
}

fn a_filter_on_user_namespaces_is_named(scene: &Scene) -> Result<()> {
    is_refused(scene, &format!("{ORDINARY} --seccomp 0"), &["restricts user namespaces"], "seccomp=unconfined")
}

fn a_rootless_root_needs_one_capability(scene: &Scene) -> Result<()> {
    let root = |names| format!("--unshare-user --uid 0 --gid 0 {}", capabilities(names));
    works(scene, &root(USUAL))?;
    is_refused(scene, &root(""), &["lacks CAP_SETFCAP;", "ordinary user"], "--user")
}

fn real_root_needs_sys_admin(scene: &Scene) -> Result<()> {
    works(scene, &capabilities(&format!("{USUAL} SYS_ADMIN")))?;
    is_refused(scene, &capabilities(USUAL), &["lacks CAP_SYS_ADMIN;", "ordinary user"], "--cap-add SYS_ADMIN")?;
    is_refused(scene, &capabilities(""), &["CAP_SYS_ADMIN", "CAP_SETUID"], "--user")
}

fn root_with_no_other_id_is_told_so(scene: &Scene) -> Result<()> {
    run(scene, "--unshare-user --cap-add ALL")?.failed(125, &["no unprivileged id"]).map(drop)
}

fn a_host_that_gives_no_listener_is_named(scene: &Scene) -> Result<()> {
    for (flag, errno, words) in [
        (libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, libc::EINVAL, "RHEL 9"),
        (libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, libc::EBUSY, "networkingMode"),
    ] {
        let (filter, options) = (refusing(libc::SYS_seccomp, 1, flag, errno), format!("{ORDINARY} --seccomp 0"));
        ensure!(
            under_filter(scene, &filter, &options, &["run", "--", "echo", "ran"])?
                .failed(125, &[words])?
                .stdout
                .is_empty()
        );
        let untraced = r#"test "$(chock run --trace off -- grep Seccomp_filters /proc/self/status | cut -f2)" = \
                $(($(grep Seccomp_filters /proc/self/status | cut -f2) + 1))
            says 'no seccomp listener' chock run --trace off -- unshare --user true
            chock log --json | grep '"status":159'
            chock start box --trace off --processes shared
            chock exec box -- sh -c 'sleep 1000 & echo $! >/tmp/job'; chock ps box | grep sleep
            chock exec box -- sh -c 'kill $(cat /tmp/job)'"#;
        script_under(scene, &filter, untraced)?;
    }
    Ok(())
}

/// Chock's question about the scope is the only ruleset whose size has that bit.
fn a_landlock_without_the_signal_scope_is_not_claimed(scene: &Scene) -> Result<()> {
    scene.script(r#"chock run -- true; says '"abi":6' chock log --json"#)?;
    let script = r#"chock run -- true; says '"abi":5' chock log --json; says '"scopes":[]' chock log --json"#;
    script_under(scene, &refusing(libc::SYS_landlock_create_ruleset, 1, 8_u32, libc::EINVAL), script)
}

fn a_guest_needs_no_listener_on_the_host(scene: &Scene) -> Result<()> {
    let filter = refusing(libc::SYS_seccomp, 1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, libc::EBUSY);
    script_under(scene, &filter, r#"same "$(run box 'echo ran')" ran"#)
}

fn a_filesystem_that_cannot_swap_names_restores_and_forks(scene: &Scene) -> Result<()> {
    let script = r#"others=child; chock start box
        chock exec box -- touch first; chock checkpoint box one; chock exec box -- touch second
        chock fork box@one child; chock restore box one
        for name in box child; do chock exec $name -- sh -c 'test -e first && test ! -e second'; done
        chock stop box; cd "$(dirname "$(find "$CHOCK_HOME" -path '*/box/sandbox.json')")"
        mv layer layer-aside; cd -; chock start box; chock exec box -- test -e first"#;
    script_under(scene, &refusing(libc::SYS_renameat2, 4, libc::RENAME_EXCHANGE, libc::EINVAL), script)
}

fn without_attributes_on_tmpfs_a_cache_changes_on_the_disk(scene: &Scene) -> Result<()> {
    let script = r#"mkdir -p ~/.cargo/bin ~/.cargo/registry/old; cp /bin/true ~/.cargo/bin/cargo; PATH=~/.cargo/bin:$PATH
        touch ~/.cargo/registry/old/file
        chock run -- sh -ec 'touch change; cd ~/.cargo/registry; rm -r old; mkdir old; touch old/remade'
        find "$CHOCK_HOME" -name remade | grep .; test ! -e ~/.cargo/registry/old/remade"#;
    script_under(scene, &refusing(libc::SYS_fsetxattr, 1, u32::MAX, libc::EOPNOTSUPP), script)
}

fn a_sandbox_of_another_architecture_is_refused_but_its_changes_apply(scene: &Scene) -> Result<()> {
    let script = r#"chock start box; chock exec box -- touch made; chock checkpoint box one; chock stop box
        sed -i "s/\"$(uname -m)\"/\"riscv64\"/" $(find "$CHOCK_HOME" -name sandbox.json)
        for command in 'start box' 'restore box one' 'fork box child'; do says 'saved on riscv64' chock $command; done
        chock verify box; chock apply box; test -e made"#;
    scene.script(script).map(drop)
}

fn any_setting_for_access_times_on_proc_works(scene: &Scene) -> Result<()> {
    let script = r#"chown -R nobody ..; cp "$CHOCK" ../copy
        for setting in noatime strictatime,nodiratime; do
            unshare --mount sh -ec "mount -o remount,bind,$setting /proc; runuser -u nobody -- ../copy run -- test -e /proc/self"
        done"#;
    scene.script(&format!("PATH=$PATH:/usr/sbin; {script}")).map(drop)
}

fn main() -> ExitCode {
    let (user, root) = (&[Rig::User], &[Rig::Native]);
    let cases = [
        on(user, "an_ordinary_user_needs_nothing", &[BWRAP], an_ordinary_user_needs_nothing),
        on(user, "a_masked_proc_is_named", &[BWRAP], a_masked_proc_is_named),
        on(user, "a_filter_on_user_namespaces_is_named", &[BWRAP], a_filter_on_user_namespaces_is_named),
        on(user, "a_rootless_root_needs_one_capability", &[BWRAP], a_rootless_root_needs_one_capability),
        on(user, "a_host_that_gives_no_listener_is_named", &[BWRAP], a_host_that_gives_no_listener_is_named),
        on(
            root,
            "any_setting_for_access_times_on_proc_works",
            &[Need::Root],
            any_setting_for_access_times_on_proc_works,
        ),
        on(
            user,
            "a_filesystem_that_cannot_swap_names_restores_and_forks",
            &[BWRAP],
            a_filesystem_that_cannot_swap_names_restores_and_forks,
        ),
        on(
            user,
            "without_attributes_on_tmpfs_a_cache_changes_on_the_disk",
            &[BWRAP],
            without_attributes_on_tmpfs_a_cache_changes_on_the_disk,
        ),
        on(
            user,
            "a_sandbox_of_another_architecture_is_refused_but_its_changes_apply",
            &[],
            a_sandbox_of_another_architecture_is_refused_but_its_changes_apply,
        ),
        on(
            &[Rig::Lab],
            "a_landlock_without_the_signal_scope_is_not_claimed",
            &[BWRAP],
            a_landlock_without_the_signal_scope_is_not_claimed,
        ),
        on(&[Rig::Microvm], "a_guest_needs_no_listener_on_the_host", &[BWRAP], a_guest_needs_no_listener_on_the_host),
        on(root, "real_root_needs_sys_admin", &[BWRAP, Need::Root], real_root_needs_sys_admin),
        on(root, "root_with_no_other_id_is_told_so", &[BWRAP, Need::Root], root_with_no_other_id_is_told_so),
    ];
    chock_testkit::run(cases.into_iter().flatten())
}
