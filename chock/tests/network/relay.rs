//! The relay's own process, and a host on which it cannot run.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use chock_confine::seccomp::{Action, Table, Test};
use chock_testkit::Case;
use chock_testkit::Need::Program;
use nix::libc;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{NATIVE, Rig, Scene, on};
use crate::secrets::descendants;

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        on(NATIVE, "relay::is_confined_and_its_death_ends_the_sandbox", &[], confined),
        on(
            &[Rig::Native],
            "relay::without_nftables_only_a_closed_sandbox_starts",
            &[Program("bash")],
            without_nftables,
        ),
    ]
}

fn confined(scene: &Scene) -> Result<()> {
    let mut command = scene.command(&["--allow=ok.test"], "grep -c relay /proc/*/comm | grep -vc :0; read end");
    let mut chock = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let _input = chock.stdin.take();
    let seen_inside = BufReader::new(chock.stdout.take().context("no output")?).lines().next().context("no line")??;
    let statuses =
        descendants(chock.id())?.into_iter().map(|pid| (pid, fs::read_to_string(format!("/proc/{pid}/status"))));
    let mut statuses = statuses.filter_map(|(pid, status)| Some((pid, status.ok()?)));
    let (pid, status) = statuses.find(|(_, status)| status.contains("chock-relay")).context("there is no relay")?;
    for line in ["CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        ensure!(status.contains(line), "{status}");
    }
    ensure!(seen_inside == "0", "a call can see the relay");
    kill_process(Pid::from_raw(pid.try_into()?).context("no pid")?, Signal::KILL)?;
    let output = chock.wait_with_output()?;
    ensure!(
        output.status.code() == Some(125) && String::from_utf8_lossy(&output.stderr).contains("relay"),
        "{output:?}"
    );
    Ok(())
}

/// A filter on one thread gives its children the error of a kernel that has no netfilter.
fn without_nftables(scene: &Scene) -> Result<()> {
    let on_such_a_host = || {
        let mut table = Table { entries: BTreeMap::new(), otherwise: Action::Allow };
        table.add(Action::Allow, "", &[(libc::SYS_socket, "socket")]);
        let netfilter = [(0, libc::AF_NETLINK), (2, libc::NETLINK_NETFILTER)];
        let netfilter = netfilter.map(|(argument, value)| Test::equals(argument, value.cast_unsigned()));
        table.except(libc::SYS_socket, Action::Fail(libc::EPROTONOSUPPORT), "", vec![netfilter.into()]);
        table.compile()?.install()?;

        scene.run(&["--allow=ok.test"], "echo ran")?.failed(125, &["needs nftables"])?;
        let script = "bash -c 'while echo >/dev/udp/198.19.200.1/9; do sleep 0.01; done'";
        scene
            .run(&["--timeout=60s"], script)?
            .failed(0, &["Network is unreachable", "not explained", "needs nftables"])?;
        let log = scene.log()?;
        ensure!(
            log.iter().filter(|record| record["kind"] == "error" && record["layer"] == "network").count() == 1,
            "{log:?}"
        );
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(on_such_a_host).join()).map_err(|_| anyhow!("the thread panicked"))?
}
