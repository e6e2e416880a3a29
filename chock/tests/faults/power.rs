//! Power cuts. The state and the project are on an ext4 image. A copy of the image that is made while it is mounted
//! lacks whatever was not flushed, as a disk does after a cut.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use chock_testkit::{Case, Need, eventually};

use crate::common::image::{self, Image};
use crate::common::random::Random;
use crate::common::script::REPOSITORY;
use crate::common::{NATIVE, Ran, Scene, on};
use crate::full::apart;

const NEEDS: &[Need] = &[Need::Root, Need::Program("git"), Need::Program("mkfs.ext4"), Need::Program("unshare")];

/// `write N` gives every file the version `N`, and commits that. `version` prints the one version that all files have.
const FUNCTIONS: &str = r#"
    write() { for f in 1 2 3 4 5 6; do yes "v$1" | head -n 3000 >f$f; sync f$f; done; rm -f only-*; echo "v$1" >only-$1; git add -A; git commit -qm "v$1"; }
    version() { v=$(head -n 1 f1); test "$(cat f? | uniq -c | xargs) $(echo only-*) $(ls -A | wc -l)" = "18000 $v only-${v#v} 10" && echo $v; }
"#;

/// One operation of a day, and the versions that the project and the sandbox have once it has ended.
struct Step {
    command: &'static str,
    project: &'static str,
    sandbox: &'static str,
}

const DAY: &[Step] = &[
    Step {
        command: "chock run --name box $DRIVER --workspace $WORKSPACE -- sh -ec \"$FUNCTIONS write 1\"",
        project: "v0",
        sandbox: "v1",
    },
    Step { command: "chock start box", project: "v0", sandbox: "v1" },
    Step { command: "chock checkpoint box one", project: "v0", sandbox: "v1" },
    Step { command: "chock exec box -- sh -ec \"$FUNCTIONS write 2\"; chock stop box", project: "v0", sandbox: "v2" },
    Step { command: "chock apply box", project: "v2", sandbox: "v2" },
    Step { command: "chock undo box", project: "v0", sandbox: "v2" },
    Step { command: "chock restore box one", project: "v0", sandbox: "v1" },
    Step { command: "chock apply box", project: "v1", sandbox: "v1" },
    Step { command: "chock stop box", project: "v1", sandbox: "v1" },
];
const BEFORE: Step = Step { command: "", project: "v0", sandbox: "v0" };

pub fn cases() -> Vec<Case> {
    let with_images = &[NEEDS, image::NEEDS].concat();
    let mut cases = on(NATIVE, "power_cuts", NEEDS, |scene| apart(scene, cut_at_random_points));
    cases.extend(on(NATIVE, "a_power_cut_spares_the_root_and_the_home", with_images, |scene| {
        apart(scene, cut_while_running)
    }));
    cases
}

/// The image, mounted where the scene has its project and its state.
struct Disk<'a> {
    scene: &'a Scene,
    image: PathBuf,
}

impl<'a> Disk<'a> {
    fn mount(scene: &'a Scene, image: PathBuf) -> Result<Self> {
        // With so long between the journal's own commits, the image does not change while it is copied.
        Ran::of(Command::new("mount").args(["-o", "loop,commit=600"]).arg(&image).arg(scene.top.join("disk")))?.ok()?;
        Ok(Self { scene, image })
    }

    fn shell(&self, script: &str) -> String {
        format!(
            "export CHOCK_HOME=$PWD/../disk/state; cd ../disk/project; export CHOCK_HOME=$(realpath -m $CHOCK_HOME)\n{FUNCTIONS}\n{script}"
        )
    }

    fn script(&self, script: &str) -> Result<String> {
        self.scene.script(&self.shell(script))
    }
}

impl Drop for Disk<'_> {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.scene.top.join("disk")).output();
        _ = fs::remove_file(&self.image);
    }
}

fn copy(from: &Path, to: &Path) -> Result<PathBuf> {
    Ran::of(Command::new("cp").arg("--sparse=always").arg(from).arg(to))?.ok().map(|_| to.to_owned())
}

/// An image with the project at version 0.
fn first_image(scene: &Scene) -> Result<PathBuf> {
    let (image, first) = (scene.top.join("working.img"), scene.top.join("first.img"));
    fs::File::create(&image)?.set_len(64 << 20)?;
    Ran::of(Command::new("mkfs.ext4").args(["-q", "-b", "4096", "-E", "lazy_itable_init=0"]).arg(&image))?.ok()?;
    let top = scene.directory("../disk")?;
    let disk = Disk::mount(scene, image)?;
    fs::set_permissions(top, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
    scene.directory("../disk/project")?;
    disk.script(&format!("{REPOSITORY}; write 0; echo MINE >other; sync -f ."))?;
    copy(&disk.image, &first)
}

/// Runs the day until `pause` after the start of step `last`, and kills all of it at once. Returns how many steps had
/// ended, and how long each took.
fn run_until(disk: &Disk, workspace: &str, last: usize, pause: Duration) -> Result<Vec<Duration>> {
    let steps: String = DAY.iter().map(|step| format!("{}; echo ended\n", step.command)).collect();
    let script = disk.shell(&format!("chock() {{ \"$CHOCK\" \"$@\"; }}; echo ready\n{steps} exec sleep 600"));
    let user = disk.scene.script("id -u")?;
    let mut day = disk.scene.host("unshare");
    std::os::unix::process::CommandExt::uid(&mut day, 0);
    std::os::unix::process::CommandExt::gid(&mut day, 0);
    day.args(["--pid", "--fork", "--kill-child", "--mount-proc", "--setuid", user.trim(), "--setgid", user.trim()]);
    day.args(["sh", "-ec", &script]).env("CHOCK", &disk.scene.executable).env("FUNCTIONS", FUNCTIONS);
    day.env("WORKSPACE", workspace).env("DRIVER", disk.scene.driver_flags().join(" "));
    let mut day = day.stdout(Stdio::piped()).stderr(fs::File::create(disk.scene.top.join("said"))?).spawn()?;
    let mut lines = BufReader::new(day.stdout.take().context("no output")?).lines();
    let mut times = Vec::new();
    for _ in 0..=last {
        let began = Instant::now();
        ensure!(lines.next().is_some(), "the day failed: {}", fs::read_to_string(disk.scene.top.join("said"))?);
        times.push(began.elapsed());
    }
    std::thread::sleep(pause);
    // Its only child is the first process of a namespace, whose end is that of all the others.
    let first: i32 = fs::read_to_string(format!("/proc/{0}/task/{0}/children", day.id()))?.trim().parse()?;
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(first), nix::sys::signal::Signal::SIGKILL)?;
    day.wait()?;
    eventually("the day has ended", || !Path::new(&format!("/proc/{first}")).exists())?;
    times.extend(lines.map(|_| Duration::ZERO));
    Ok(times.split_off(1))
}

fn cut_at_random_points(scene: &Scene) -> Result<()> {
    let number = |name: &str, usual: u64| std::env::var(name).map_or(Ok(usual), |text| text.parse());
    let mut random = Random::new(number("CHOCK_FAULT_SEED", 1)? + scene.rig as u64 * 1000);
    let (first, working) = (first_image(scene)?, scene.top.join("working.img"));
    let times = run_until(&Disk::mount(scene, copy(&first, &working)?)?, "overlay", DAY.len(), Duration::ZERO)?;
    for round in 0..usize::try_from(number("CHOCK_FAULT_CUTS", DAY.len() as u64)?)? {
        let (step, workspace) = (round % DAY.len(), random.pick(&["overlay", "overlay", "copy"]));
        let pause = times[step] * u32::try_from(random.below(1100))? / 1000;
        let disk = Disk::mount(scene, copy(&first, &working)?)?;
        let ended = run_until(&disk, workspace, step, pause)?.len();
        // A commit of the journal stores every name and size, and none of the data that nobody has flushed.
        let commits_journal = random.below(2) == 0;
        fs::write(scene.top.join("disk/unflushed"), "data")?;
        if commits_journal {
            disk.script("echo data >../flushed; sync ../flushed")?;
        }
        let after_the_cut = copy(&working, &scene.top.join("cut.img"))?;
        drop(disk);
        let disk = Disk::mount(scene, after_the_cut)?;
        let control = |name: &str| fs::read(scene.top.join("disk").join(name)).is_ok_and(|data| !data.is_empty());
        ensure!(!control("unflushed") && control("flushed") == commits_journal, "this was no power cut");
        check(&disk, ended).with_context(|| {
            format!("round {round}: {workspace}, {pause:?} into step {step}, {ended} ended, journal {commits_journal}")
        })?;
    }
    Ok(())
}

/// An image's root and a fork's home directory keep what an earlier stop has flushed, and what a program has synced.
fn cut_while_running(scene: &Scene) -> Result<()> {
    Image::busybox()?.save(scene, "image")?;
    let (first, working) = (first_image(scene)?, scene.top.join("working.img"));
    let disk = Disk::mount(scene, copy(&first, &working)?)?;
    let (working, cut) = (working.display(), scene.top.join("cut.img"));
    disk.script(&format!(
        r#"others="plain rooted"; start plain; chock fork plain box; start rooted --image oci:../../image
        write_in() {{ chock exec $1 -- sh -ec "echo $2 | dd of=\$HOME/$2 $3"; }}
        for name in box rooted; do write_in $name stopped; chock stop $name; chock start $name; done
        for name in box rooted; do write_in $name synced conv=fsync; done
        echo data >../unflushed; cp --sparse=always {working} {}"#,
        cut.display()
    ))?;
    drop(disk);
    let script = r#"others=rooted; test ! -s ../unflushed
        for name in box rooted; do
            says "the host went down" chock start $name
            same "$(echo $(chock exec $name -- sh -c 'cat ~/stopped ~/synced'))" "stopped synced"
        done"#;
    Disk::mount(scene, cut)?.script(script).map(drop)
}

/// After a cut, all is as it was before the step that was under way, or as it is after it.
fn check(disk: &Disk, ended: usize) -> Result<()> {
    let before = ended.checked_sub(1).map_or(&BEFORE, |last| &DAY[last]);
    let after = DAY.get(ended).unwrap_or(before);
    let one_of = r#"one_of() { [ "$1" = "$2" ] || same "$1" "$3"; }
        refs() { git log -1 --format=%s chock/box -- 2>/dev/null || echo v0; }"#;
    if ended == 0 && disk.script("chock diff box --stat").is_err() {
        // Nothing of it had been reported, so it need not exist. Its name must be usable.
        return disk.script("same $(version) v0; chock rm --force box || true; run box true").map(drop);
    }
    disk.script(&format!(
        r#"{one_of}
        chock diff box --stat; one_of "$(version)" {} {}; same "$(refs)" "$(version)"; git fsck --strict
        chock start box; kept=$(inside 'head -n 1 f1'); one_of "$kept" {} {}
        same "$(inside 'git log -1 --format=%s; git status -s; git fsck --no-dangling' | grep -v other)" $kept
        chock stop box; chock diff box --stat; chock apply box; same "$(version) $(refs) $(cat other)" "$kept $kept MINE"
        if [ {ended} -ge 3 ]; then chock restore box one; same "$(inside 'cat f? | uniq')" v1; fi
        if [ $kept != v0 ]; then chock undo box; version; fi
        chock rm --force box"#,
        before.project, after.project, before.sandbox, after.sandbox
    ))
    .map(drop)
}
