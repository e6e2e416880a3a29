//! The native driver on other kernels and settings, as an ordinary user. Each setting is made only in the lab.

use anyhow::{Result, ensure};

use crate::lab::{Lab, Series};
use crate::workspace::Workspace;
use crate::{newcomer, nobody};

struct Host {
    name: &'static str,
    series: Series,
    boot_arguments: &'static str,
    /// What a refusal must say, and what `chock doctor` must advise. `None` if the suite must hold.
    refusal: Option<[&'static str; 2]>,
}

#[rustfmt::skip]
const HOSTS: &[Host] = &[
    Host { name: "linux-6.1", series: Series::Linux6_1, boot_arguments: "",
        refusal: Some(["this kernel has ABI 2", "use Linux 6.2 or later"]) },
    Host { name: "no-landlock", series: Series::Linux6_12, boot_arguments: "lsm=bpf",
        refusal: Some(["use Landlock", "to the `lsm=` list"]) },
    Host { name: "no-user-namespaces", series: Series::Linux6_12, boot_arguments: "sysctl.user.max_user_namespaces=0",
        refusal: Some(["restricts user namespaces", "sysctl user.max_user_namespaces"]) },
    Host { name: "user-namespaces-for-root", series: Series::Linux6_12,
        boot_arguments: "sysctl.kernel.unprivileged_userns_clone=0",
        refusal: Some(["restricts user namespaces", "sysctl kernel.unprivileged_userns_clone=1"]) },
    Host { name: "linux-6.12", series: Series::Linux6_12, boot_arguments: "", refusal: None },
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The hosts to try [default: all]
    #[arg(value_parser = HOSTS.iter().map(|host| host.name).collect::<Vec<_>>())]
    hosts: Vec<String>,
}

impl Host {
    fn script(&self) -> String {
        let Some([cause, fix]) = self.refusal else { return "uname -r; chock doctor; chock-escape".into() };
        format!(
            r#"ends() {{
                status=$1 words=$2; shift 2
                "$@" >../said 2>&1 && ended=0 || ended=$?
                cat ../said; test $ended = $status; grep -qF "$words" ../said
            }}
            uname -r
            ends 125 '{cause}' chock run --in-place -- touch ran; test ! -e ran
            ends 2 '{cause}' chock-escape
            ends 1 '{fix}' chock doctor"#
        )
    }
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let (workspace, prefix) = (Workspace::find()?, nobody::open_directory()?);
    workspace.build_programs()?;
    nobody::install(&workspace.release_directory(), workspace.program_names(), prefix.path())?;
    let (mut summary, mut failures) = (String::new(), 0);
    for host in
        HOSTS.iter().filter(|host| arguments.hosts.is_empty() || arguments.hosts.iter().any(|it| it == host.name))
    {
        eprintln!("--> {}", host.name);
        let mut lab = Lab::new(&workspace);
        (lab.series, lab.boot_arguments, lab.needs_image) = (host.series, host.boot_arguments, false);
        let verdict = match lab.run(vec![newcomer::program(&workspace, prefix.path(), &host.script())?]) {
            Ok(0) => if host.refusal.is_some() { "refused, with the cause" } else { "held" }.into(),
            outcome => {
                failures += 1;
                outcome.map_or_else(|error| format!("FAILED: {error:#}"), |_| "FAILED".into())
            }
        };
        summary += &format!("{:<26}{verdict}\n", host.name);
    }
    print!("{summary}");
    ensure!(failures == 0, "{failures} of the hosts neither held nor refused as they should");
    Ok(0)
}
