//! Starting from an image and pulling one, beside rootless podman.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use chock_bench::{Bench, Comparison, Contestant, Place, Podman, Project, Registry, run_to_end};

fn main() -> Result<()> {
    chock_testkit::lend_ids()?;
    let mut bench = Bench::from_arguments();
    bench.compare("image/run", Place::Host, || {
        let (project, podman) = (Project::of_an_ordinary_user()?, Podman(Project::of_an_ordinary_user()?));
        let registry = Registry::start(&project)?;
        let image = registry.image.as_str();
        run_to_end(project.chock(&["pull", image]).stderr(Stdio::null()))?;
        podman.pull(image)?;
        let theirs = podman.run_true(image)?;
        let ours =
            Contestant::command("chock run --image", project.chock(&["run", "--image", image, "--", "/bin/true"]));
        Ok(Comparison::new(ours)
            .beside(Contestant::command("podman run --rm", theirs).target(0.1))
            .beside(project.chock_run(&[], &["/bin/true"]).target(1.2))
            .pausing(Duration::from_millis(50))
            .keeping((project, podman)))
    })?;
    bench.compare("image/pull", Place::Host, || {
        let (project, podman) = (Project::of_an_ordinary_user()?, Podman(Project::of_an_ordinary_user()?));
        let registry = Registry::start(&project)?;
        let [one, other] = [registry.image.clone(), registry.image.clone()];
        let ours = Contestant::self_timed("chock pull", move || {
            let began = Instant::now();
            let time = run_to_end(project.chock(&["pull", &one]).stderr(Stdio::null())).map(|()| began.elapsed())?;
            run_to_end(&mut project.chock(&["images", "--remove", &one])).map(|()| time)
        });
        let theirs = Contestant::self_timed("podman pull", move || {
            let began = Instant::now();
            let time = podman.pull(&other).map(|()| began.elapsed())?;
            run_to_end(&mut podman.command(&["rmi", &other])?).map(|()| time)
        });
        Ok(Comparison::new(ours).beside(theirs.target(1.0)).keeping(registry))
    })
}
