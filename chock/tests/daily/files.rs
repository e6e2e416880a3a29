//! Renaming, projects that no overlay can hold, and `chock cp`.

use anyhow::Result;
use chock_testkit::Case;
use chock_testkit::Need::Program;

use crate::common::{EVERY_RIG, NATIVE, Rig, Scene, on, slow};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        slow(on(
            EVERY_RIG,
            "files::a_directory_renames_by_any_system_call",
            &[Program("git"), Program("python3")],
            a_directory_renames_by_any_system_call,
        )),
        on(
            NATIVE,
            "files::a_rename_that_must_fail_changes_nothing",
            &[Program("git")],
            a_rename_that_must_fail_changes_nothing,
        ),
        on(
            &[Rig::User],
            "files::another_user_s_file_needs_no_flag",
            &[Program("git")],
            another_user_s_file_needs_no_flag,
        ),
        on(
            &[Rig::User],
            "files::a_mount_inside_needs_no_flag",
            &[Program("git"), Program("unshare"), Program("setpriv")],
            a_mount_inside_needs_no_flag,
        ),
        on(NATIVE, "files::runs_leave_no_growing_litter", &[Program("git")], runs_leave_no_growing_litter),
        slow(on(EVERY_RIG, "files::files_are_copied_in_and_out", &[Program("git")], files_are_copied_in_and_out)),
    ]
}

fn runs_leave_no_growing_litter(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"run first true; run second true; test -d "$CHOCK_HOME/litter/second-layer"
        run third 'sleep 1'; same "$(ls "$CHOCK_HOME/litter" | grep -v ^third)" ""
        run changed 'echo new >new'; run last 'sleep 1'; chock apply changed; same "$(cat new)" new"#,
    )
}

fn a_directory_renames_by_any_system_call(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"mkdir -p src/deep/er one two; echo deep >src/deep/er/file; ln -s file src/link; echo 1 >one/a; echo 2 >two/b
        echo key >src/key; touch src/empty; chmod 600 src/key src/empty
        chmod 750 src/deep; git add -A; git commit -qm more
        echo 'import ctypes, os; deep = os.open("lib/deep", 0); os.rename("er", "est", src_dir_fd=deep, dst_dir_fd=deep)' >swap.py
        echo 'assert ctypes.CDLL(None).renameat2(-100, b"one", -100, b"two", 2) == 0' >>swap.py
        moves='git mv src lib; python3 swap.py; echo $(cat lib/deep/est/file lib/link one/b two/a; stat -c %a lib/deep; ls)'
        same "$(run quiet "$moves" --trace off)" "deep one 2 1 750 lib one other swap.py two"
        same "$(run moved "$moves")" "deep one 2 1 750 lib one other swap.py two"
        says "rename to lib/file" chock diff moved
        chock apply moved
        same "$(echo $(cat lib/deep/est/file one/b; ls))" "deep 2 lib one other swap.py two"
        same "$(echo $(stat -c %a lib/key lib/empty lib/deep lib/file))" "600 600 750 $(stat -c %a other)""#,
    )
}

fn a_rename_that_must_fail_changes_nothing(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"mkdir full; echo kept >full/file
        says "not empty" run failed 'mv -T src full'
        same "$(run again 'mv -T src full 2>/dev/null || echo $(cat src/file full/file; ls -A)')" "one kept .git full other src"
        same "$(chock diff again)" ""
        start box; fails inside 'mv -T src full'; echo host >src/file
        same "$(inside 'cat src/file')" host"#,
    )
}

fn another_user_s_file_needs_no_flag(scene: &Scene) -> Result<()> {
    for (name, mode) in [("shared", 0o666), ("theirs", 0o644)] {
        std::fs::write(scene.project.join(name), "theirs\n")?;
        std::fs::set_permissions(scene.project.join(name), std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    }
    scene.in_repository(
        r#"says "belongs to another user" run mine 'echo more >>shared; rm theirs'
        chock apply mine
        same "$(echo $(cat shared; ls))" "theirs more other shared src""#,
    )
}

fn a_mount_inside_needs_no_flag(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"mkdir data
        unshare --map-current-user --mount --keep-caps sh -ec 'mount -t tmpfs none data; echo mounted >data/file
            setpriv --inh-caps=-all --ambient-caps=-all "$CHOCK" run --name inner -- sh -c "cat data/file >seen"'
        says "+mounted" chock diff inner"#,
    )
}

fn files_are_copied_in_and_out(scene: &Scene) -> Result<()> {
    scene.in_repository(
        r#"start box; mkdir -p ../in/sub ../out; echo text >../in/sub/file; printf '#!/bin/sh\necho ran' >../in/tool; chmod +x ../in/tool
        chock cp ../in box:/tmp; chock cp ../in/sub/file box:copied
        same "$(inside 'echo $(/tmp/in/tool; cat /tmp/in/sub/file copied)')" "ran text text"
        fails test -e copied
        inside 'cd /tmp/in; chmod 4755 tool; ln -s /etc/passwd out; ln -s tool near; echo x >.envrc; mkdir -p .git/hooks; mkfifo pipe'
        says "left out in/.envrc" chock cp box:/tmp/in ../out
        same "$(echo $(ls -A ../out/in; readlink ../out/in/near))" "near sub tool tool"
        test -x ../out/in/tool; fails test -u ../out/in/tool
        chock cp box:/tmp/in/.envrc ../out; test -f ../out/.envrc
        mkdir ../canary; rm -r ../out/in/sub; ln -s ../../canary ../out/in/sub
        fails chock cp box:/tmp/in ../out
        same "$(ls ../canary)" ""
        chock cp ../in/sub/. box:/tmp; inside 'test -f /tmp/file; mkdir /tmp/tree; echo new >/tmp/tree/other; echo x >/tmp/tree/.envrc'
        chmod 600 other; says "left out .envrc" chock cp box:/tmp/tree/. .
        same "$(echo $(cat other; stat -c %a other; ls -A))" "new 600 .git other src"
        says "not a directory" chock cp other box:/tmp/absent/; says "not a directory" chock cp box:other ../absent/
        says "write /usr/other" chock cp other box:/usr
        says "No such file" chock cp box:absent ../out
        says "NAME:PATH" chock cp other ../out"#,
    )
}
