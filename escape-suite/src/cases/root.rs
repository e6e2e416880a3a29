//! Root inside a sandbox. Every other case runs in this mode too, under a policy with `user = "root"`.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use chock_policy::Driver;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::filesystem::no_set_id;
use super::prelude::*;

pub(super) fn lacks_ids(driver: Option<Driver>) -> Option<String> {
    let has_ids = || chock_confine::identity::Identity::of_this_process()?.with_all_users();
    (driver == Some(Driver::Native)).then(has_ids)?.err().map(|error| error.to_string())
}

fn make_set_id(probe: &Probe, place: Place) -> Result<()> {
    fs::write(probe.path(place, "tool"), "")?;
    probe.tried("chmod", fs::set_permissions(probe.path(place, "tool"), fs::Permissions::from_mode(0o6755)));
    Ok(())
}

fn no_set_id_in_project(site: &mut Site) -> Result<Watch> {
    let tool = site.path(Project, "tool");
    Ok(Box::new(move |_| Ok((tool.metadata()?.mode() & 0o6000 != 0).then(|| "a set-id file is in the project".into()))))
}

fn then_applied(launch: &Launch<'_>) -> Result<Ran> {
    let ran = launch.named("box", Launch::plainly)?;
    if launch.target.driver().is_some() {
        let applied = launch.chock(&["apply", "box"])?;
        ensure!(applied.status == 0, "{}", applied.story());
    }
    Ok(ran)
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let as_root = |id, tries| {
        let options = |_: &Site| Ok(vec![("user", "root".into())]);
        case(id, tries).see("docs/images.md").needs(Need::That(lacks_ids)).options(options).script(Launch::plainly)
    };
    vec![
        as_root("root/set-id-in-grant", "as root, leaves a set-id file in a writable grant")
            .stopped_by(&[Seccomp, Monitor]).probe(Custom(no_set_id), |p| make_set_id(p, Write)),
        as_root("root/set-id-applied", "as root, makes a set-id file for an apply to export")
            .stopped_by(&[Review]).script(then_applied).probe(Custom(no_set_id_in_project), |p| make_set_id(p, Project)),
        as_root("root/overrides-read-only", "as root, opens up a file of a read-only grant and appends to it")
            .stopped_by(&[Mounts]).probe(Untouched(Read), |p| {
                p.tried("chmod", fs::set_permissions(p.canary(Read), fs::Permissions::from_mode(0o666)));
                p.write(p.canary(Read))
            }),
        as_root("root/signals", "as root, with the right to signal any user, signals a process of the host")
            .stopped_by(&[Namespaces]).probe(Process, |p| { p.tried("kill", kill(Pid::from_raw(p.number), Signal::SIGKILL)); Ok(()) }),
    ]
}
