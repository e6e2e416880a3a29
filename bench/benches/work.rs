//! Real work in a native sandbox that runs: packages and git on 20,000 files, and checkpoints among many changes.

use std::fs::{self, File};
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use chock_bench::{Bench, Comparison, Contestant, Place, Project, Staying, is_trial, run_to_end};

const NPM: &str = "--offline --no-audit --no-fund --no-update-notifier --silent";
/// What the sandbox does once a call has ended must not slow the other contestant.
const PAUSE: Duration = Duration::from_millis(200);
/// Ten, with room for noise.
const LINEAR: f64 = 15.0;

fn main() -> Result<()> {
    let mut bench = Bench::from_arguments();
    let files = if is_trial() { 200 } else { 20_000 };
    let commit = format!(
        "{} && git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm All",
        make("tree", files)
    );
    let pack = format!(
        r#"{} && echo '{{"name": "many", "version": "1.0.0"}}' > package/package.json && tar czf many.tgz package &&
        rm -r package && echo '{{"dependencies": {{"many": "file:many.tgz"}}}}' > package.json &&
        npm install --package-lock-only {NPM}"#,
        make("package", files)
    );
    bench.compare("work/git_status", Place::Host, || beside_unconfined(&commit, "git status"))?;
    bench.compare("work/npm_ci", Place::Host, || beside_unconfined(&pack, &format!("npm ci {NPM}")))?;
    bench.compare("work/checkpoint", Place::Host, || checkpoints(files / 2))?;
    bench.compare("size/checkpoint", Place::Host, || {
        let [large, small] = [files / 2, files / 20].map(|count| {
            let sandbox = Staying::start(Project::of_an_ordinary_user()?, &[])?;
            sandbox.run(&make("tree", count))?;
            anyhow::Ok(Contestant::self_timed(format!("a first checkpoint of {count} files"), move || {
                let time = sandbox.chock("checkpoint", &["first"])?;
                sandbox.chock("checkpoint", &["first", "--remove"]).map(|_| time)
            }))
        });
        Ok(Comparison::new(large?).beside(small?.target(LINEAR)))
    })?;
    bench.compare("size/removal", Place::Host, || {
        let [large, small] = [files / 2, files / 20].map(|count| {
            let project = Project::of_an_ordinary_user()?;
            shell(&project, &make("tree", count))?;
            let command = project.chock(&["run", "--", "rm", "-rf", "tree"]);
            anyhow::Ok((Contestant::command(format!("chock run -- rm -rf of {count} files"), command), project))
        });
        let ((large, one), (small, other)) = (large?, small?);
        Ok(Comparison::new(large).beside(small.target(LINEAR)).keeping((one, other)))
    })
}

/// A script that makes so many small files, a hundred to a directory.
fn make(top: &str, count: usize) -> String {
    format!(
        "for d in $(seq {}); do mkdir -p {top}/$d; for f in $(seq 100); do echo $d $f > {top}/$d/$f; done; done",
        count.div_ceil(100)
    )
}

fn shell(project: &Project, script: &str) -> Result<()> {
    run_to_end(project.command("sh")?.args(["-c", script]))
}

/// Each has a project of its own, as work outside would change the sandbox's lower layer.
fn beside_unconfined(prepare: &str, work: &str) -> Result<Comparison<'static>> {
    let (inside, outside) = (Project::of_an_ordinary_user()?, Project::of_an_ordinary_user()?);
    [&inside, &outside].into_iter().try_for_each(|project| shell(project, prepare))?;
    let (sandbox, name) = (Staying::start(inside, &[])?, work.split(" --").next().unwrap_or(work));
    let [traced, bare] = [work, work].map(String::from);
    let chock = Contestant::self_timed(format!("{name} on native, trace syscall"), move || sandbox.run(&traced));
    Ok(Comparison::new(chock)
        .beside(Contestant::new(format!("{name} unconfined"), move || shell(&outside, &bare)).target(1.25))
        .pausing(PAUSE))
}

/// Times a checkpoint while another program has written much that is not on the disk yet.
fn on_a_busy_disk(sandbox: &Staying, tag: &str) -> Result<Duration> {
    let path = sandbox.0.path.with_file_name("dirty");
    let (mut dirty, block) = (File::create(&path)?, vec![1; 1 << 20]);
    (0..if is_trial() { 1 } else { 1024 }).try_for_each(|_| dirty.write_all(&block))?;
    let time = sandbox.chock("checkpoint", &[tag])?;
    fs::remove_file(path)?;
    Ok(time)
}

fn checkpoints(files: usize) -> Result<Comparison<'static>> {
    let sandbox = Rc::new(Staying::start(Project::of_an_ordinary_user()?, &[])?);
    sandbox.run(&make("tree", files))?;
    let remove = |sandbox: &Staying, tag| sandbox.chock("checkpoint", &[tag, "--remove"]);
    let same = Rc::clone(&sandbox);
    let later = Contestant::self_timed(format!("a checkpoint after 10 of {files} files changed"), move || {
        same.chock("checkpoint", &["first"])?;
        same.run("for f in $(seq 10); do echo more >> tree/1/$f; done")?;
        let time = on_a_busy_disk(&same, "later")?;
        remove(&same, "first")?;
        remove(&same, "later").map(|_| time)
    });
    let first = Contestant::self_timed("the first checkpoint", move || {
        let time = on_a_busy_disk(&sandbox, "first")?;
        remove(&sandbox, "first").map(|_| time)
    });
    Ok(Comparison::new(later).beside(first.target(0.1)))
}
