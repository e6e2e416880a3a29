//! Running copies of a sandbox.

mod common;

use anyhow::Result;
use chock_testkit::Need::Program;
use common::image::{Image, NEEDS};
use common::{EVERY_RIG, NATIVE, Rig, Scene, on, slow};

fn main() -> std::process::ExitCode {
    let (git, guest) = (&[Program("git"), Program("jq")], &[Rig::Microvm]);
    common::image::run([
        slow(on(EVERY_RIG, "forks_have_everything_and_outlive_their_parent", NEEDS, have_everything)),
        slow(on(EVERY_RIG, "a_checkpoint_and_a_stopped_sandbox_fork", git, a_checkpoint_and_a_stopped_sandbox)),
        on(NATIVE, "forks_of_a_checkpoint_copy_nothing", git, copy_nothing),
        on(NATIVE, "a_fork_s_commits_and_renames_are_applied", git, commits_and_renames),
        on(NATIVE, "ports_and_audit_files_stay_with_the_parent", git, ports_and_audit_files),
        on(NATIVE, "what_cannot_be_forked_is_refused", git, refusals),
        on(NATIVE, "a_log_that_is_not_the_parent_s_is_found_out", git, chained_logs),
        on(NATIVE, "checkpoints_share_unchanged_files_and_stay_apart", git, checkpoints_stay_apart),
        on(guest, "a_guest_s_processes_go_on_with_new_randomness", &[], processes_go_on),
        on(guest, "a_busy_process_draws_no_number_twice", &[Program("gcc")], draws_no_number_twice),
    ])
}

fn have_everything(scene: &Scene) -> Result<()> {
    Image::busybox()?.save(scene, "image")?;
    let script = r#"echo old >gone; others="a b c"; start box --image oci:../image
        inside 'echo root >/opt/file; chown 9 /opt/file; echo home >~/file; echo project >file; rm gone /bin/od'
        chock fork box a b; inside 'echo later >/opt/file'; chock rm -f box
        all='echo $(cat /opt/file ~/file file; stat -c %u /opt/file; ls gone /bin/od own 2>/dev/null)'
        chock exec a -- sh -c 'echo a >own'
        same "$(chock exec b -- sh -c "$all")" "root home project 9"
        chock fork a c; chock rm -f a; chock stop c; chock start c
        same "$(chock exec c -- sh -c "$all")" "root home project 9 own"
        chock apply c; same "$(echo $(ls; cat file own))" "file own project a"
        chock rm -f b c; same "$(find "$CHOCK_HOME" -name file)" """#;
    scene.script(script).map(drop)
}

fn a_checkpoint_and_a_stopped_sandbox(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"others="a b c"; start box; inside 'echo first >other'; chock checkpoint box first; inside 'echo second >other'
        chock fork box@first a; same "$(chock exec a -- cat other)" first; chock exec a -- sh -c 'echo a >other'
        chock stop box; chock fork box b; same "$(chock exec b -- cat other)" second
        chock start box; chock restore box first; same "$(inside 'cat other')" first
        chock checkpoint box first --remove; chock apply a; same "$(cat other)" a
        fails chock apply b; same "$(cat other)" a
        run once 'echo once >new'; chock fork once c; same "$(chock exec c -- cat new)" once"#,
    )
}

fn copy_nothing(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"others="a b c d"; start box; inside 'head -c 20000000 /dev/urandom >large'; chock checkpoint box ready
        inodes() { find "$CHOCK_HOME" -name large -printf '%i\n' 2>/dev/null | sort -u; }
        before=$(inodes); chock fork box@ready a b; chock fork box@ready c d; same "$(inodes)" "$before"
        same "$(chock exec d -- cksum large)" "$(inside 'cksum large')""#,
    )
}

fn commits_and_renames(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"others=a; start box; inside 'mv src lib; git add -A; git commit -qm second'; chock fork box a
        chock exec a -- sh -ec 'mv lib final; git add -A; git commit -qm third'; chock rm -f box; chock apply a
        same "$(echo $(ls; cat final/file))" "final other one"
        same "$(echo $(git log --all --topo-order --format=%s))" "third second first""#,
    )
}

fn ports_and_audit_files(scene: &Scene) -> Result<()> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    scene.in_repository(&format!(
        r#"others=a; start box --publish {port} --audit ../own.jsonl --pids 77; chock fork box a; chock exec a -- cat other
        chock stop box; fails grep '"cat"' ../own.jsonl
        chock log a --json | grep '"cat"'; fails grep {port} "$CHOCK_HOME/sandboxes/a/policy.toml"
        grep 77 "$CHOCK_HOME/sandboxes/a/policy.toml""#
    ))
}

fn refusals(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"others=live; start live --in-place; says "works in place" chock fork live a; chock stop live
        start box; says "is taken" chock fork box a live; says "is taken" chock fork box a a
        says missing chock fork box@missing a; says missing chock fork missing a
        same "$(echo $(chock ls --json | jq -r '.sandboxes[].name' | sort))" "box live""#,
    )
}

fn chained_logs(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"others=a; start box; inside true; chock fork box a; chock stop box; chock stop a; chock verify a
        link=$(chock log a --json | jq -c 'select(.kind == "start") | .enforced.parent')
        same "$(chock log box --json | jq -c "select(.seq == $link.seq) | [.kind, .args]")" '["copies",["a"]]'
        sed -i '/"copies"/,$d' "$CHOCK_HOME/sandboxes/box/audit.jsonl"; fails chock verify a"#,
    )
}

fn checkpoints_stay_apart(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"start box; inside 'echo same >same; echo 1 >edited; echo 1 >mode; sleep 0.1'; chock checkpoint box first
        inside 'touch -r edited /tmp/time; echo 2 >edited; touch -r /tmp/time edited; chmod 600 mode'; chock checkpoint box second
        # Elsewhere a change time does not prove that a file is unchanged, so it is copied again.
        case $(stat -f -c %T "$CHOCK_HOME") in ext*|xfs|btrfs) copies=1;; *) copies=2;; esac
        same "$(find "$CHOCK_HOME"/sandboxes/box/checkpoints -name same -printf '%i\n' | uniq | wc -l)" $copies
        for tag in first second first; do
            chock restore box $tag; inside 'echo $(cat same edited; stat -c %a mode); echo more >>same' >>../seen
        done
        same "$(echo $(cat ../seen))" "same 1 644 same 2 600 same 1 644""#,
    )
}

fn processes_go_on(scene: &Scene) -> Result<()> {
    let script = r#"others="a b"; start box --processes shared
        inside 'mkfifo /tmp/ask /tmp/say; (held=memory; read _ </tmp/ask; echo $held $(od -An -N8 -tx8 /dev/urandom) >/tmp/say) >/dev/null 2>&1 &'
        chock fork box a b; chock rm -f box
        ask() { chock exec $1 -- sh -c 'echo >/tmp/ask; cat /tmp/say; echo $0 >mine' $1; }
        one=$(ask a) two=$(ask b); same "${one% *} ${two% *}" "memory memory"; test "$one" != "$two"
        chock apply b; same "$(cat mine)" b; chock stop a; chock verify a"#;
    scene.script(script).map(drop)
}

/// Each draw has the time just before it. So a number that two sandboxes have with different times was drawn after the fork.
fn draws_no_number_twice(scene: &Scene) -> Result<()> {
    scene.file("draw.c", include_str!("fixtures/draw.c"))?;
    let script = r#"others="a b"; gcc -o draw draw.c; start box --processes shared
        inside './draw >/tmp/drawn 2>&1 & until test -s /tmp/drawn; do sleep 0.1; done'
        chock fork box a b
        for name in box a b; do
            chock exec $name -- sh -ec 'touch /tmp/enough; until test -e /tmp/done; do sleep 0.1; done; cat /tmp/drawn' >../$name
        done
        test "$(sort ../a ../b | uniq -d | wc -l)" -gt 0; test "$(sort ../a ../b | uniq -u | wc -l)" -gt 0
        same "$(sort -u ../box ../a ../b | cut -d' ' -f1 | uniq -d)" """#;
    scene.script(script).map(drop)
}
