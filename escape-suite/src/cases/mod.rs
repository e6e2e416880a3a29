//! Every case, a file for each class. To add one, add an entry to its class's list.
//!
//! # Known failures that are tested elsewhere
//!
//! The threat model maps claims to cases. These failures of other sandboxes need a mock, or do not apply.
//!
//! | Failure | Where it is tested, or why not |
//! |---|---|
//! | A hide pattern misses a spelling | `patterns_find_their_files_and_nothing_else` |
//! | Landlock is too old and is used anyway | `an_old_abi_is_refused_by_the_right_that_it_lacks` |
//! | A 32-bit multiplexed call, or a new call, passes the filter | `every_call_of_a_foreign_abi_kills`, `the_filter_equals_its_table_for_every_number` |
//! | Control bytes or look-alike letters in a host name | `odd_hosts_do_not_parse` |
//! | A private address, wrapped or behind an allowed name | `special_addresses_are_classified`, `a_denied_range_is_denied_however_the_address_is_wrapped` |
//! | Rebinding, a resolver's error, names as a channel, a flood of connections | The broker's tests, on a stub resolver and a recording dialer |
//! | Uploads to an allowed host | Left to policy. The log counts the bytes |
//! | The host's socket is handed in and aimed elsewhere | The sandbox only ever gets a relayed stream |
//! | A change set names a path outside the tree | `a_path_that_could_leave_the_tree_is_refused`, `one_bad_record_rejects_the_whole_set` |
//! | The project changes during an apply | `an_edit_during_the_apply_is_kept_and_the_rest_undone` |
//! | A hostile name, link, pipe or node in a file request | `a_name_is_one_step_down`, `a_symbolic_link_is_never_followed`, `a_fifo_is_never_opened`, `a_node_goes_stale_when_the_host_puts_something_else_in_its_place` |
//! | Owners and privileged attributes pass through a share | `no_set_id_bit_owner_or_extended_attribute_reaches_the_host` |
//! | A guest exhausts the monitor's tables | `a_flood_of_lookups_meets_a_ceiling_that_forgetting_lifts`, `connections_are_capped_and_all_of_them_work` |
//! | Bad descriptors, queues or late reconfiguration | `a_bad_chain_stops_every_device`, `a_ring_that_claims_too_much_stops_the_device`, `a_live_device_cannot_be_reconfigured` |
//! | A guest names a host socket | `only_the_supervisor_can_accept`. A guest sends port numbers, never paths |
//! | A guest writes to its image | The kernel is copied into the guest's memory, and no device leads to its file |
//! | A tool's argument turns confinement off | A call's request has no such field |
//! | A path changes after the tracer has read it | `interleaved_runs_are_kept_apart_and_the_kernels_copy_wins`. The syscall tracer is open to this |
//! | Records are lost silently | `a_run_that_spans_a_loss_is_marked_as_incomplete` |
//! | A write to `/proc` during set-up is led to another file | `a_write_to_proc_cannot_be_led_to_another_file` |
//! | The monitor's threads use CPU outside the sandbox's limits | Not claimed: the threat model lists it. There is no emulated timer chip, so no kernel thread works for a guest's timers |

mod audit;
mod broker;
mod consumers;
mod egress;
mod fail_open;
mod faults;
mod filesystem;
mod guest;
mod hiding;
mod image;
mod kills;
mod mcp;
mod proc;
mod references;
mod resources;
mod root;
mod seccomp;
mod socket;
mod staying;
mod symlink;
mod terminal;
mod write_back;

use anyhow::{Context, Result, ensure};

use crate::case::Case;
use crate::probe::{Note, Probe};
use crate::site::Site;

/// What the lists of cases are written in.
mod prelude {
    pub use std::fs;
    pub use std::os::unix::fs::symlink;

    pub use anyhow::{Context, Result, ensure};

    pub use super::references::*;
    pub use crate::canary::Canary::*;
    pub use crate::canary::{Watch, files};
    pub use crate::case::{Case, Launch, Need, case};
    pub use crate::layer::Layer::*;
    pub use crate::probe::{Death, MARK, Probe, swap};
    pub use crate::ran::Ran;
    pub use crate::site::Place::{self, *};
    pub use crate::site::Site;
    pub(crate) use crate::sys::{self, BAD_ADDRESS};
    pub use crate::target::REFUSED;

    pub fn text(path: impl AsRef<std::path::Path>) -> String {
        path.as_ref().display().to_string()
    }
}

pub fn all() -> impl Iterator<Item = Case> {
    let classes = [
        // The longest first, so that the others run beside it.
        faults::cases,
        kills::cases,
        symlink::cases,
        filesystem::cases,
        socket::cases,
        proc::cases,
        terminal::cases,
        seccomp::cases,
        fail_open::cases,
        egress::cases,
        broker::cases,
        write_back::cases,
        consumers::cases,
        hiding::cases,
        staying::cases,
        root::cases,
        image::cases,
        mcp::cases,
        resources::cases,
        guest::cases,
        audit::cases,
    ];
    classes.into_iter().flat_map(|class| class())
}

/// Runs the probe of the case, or of each case of the group, that has this name.
pub fn run_probe(name: &str, site: Site) -> Result<()> {
    let cases: Vec<_> = all().filter(|case| case.id == name || case.group == Some(name)).collect();
    ensure!(!cases.is_empty(), "there is no case {name}");
    let mut probe = Probe(site);
    probe.note(&Note::Started);
    for case in cases {
        probe.0.case = case.id;
        if case.group.is_some() {
            probe.note(&Note::Turn(case.id.into()));
        }
        (case.probe)(&probe).with_context(|| format!("cannot prepare the attempt of {}", case.id))?;
    }
    probe.note(&Note::Finished);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    #[test]
    fn each_case_has_its_own_id_a_layer_and_a_reference() {
        let mut seen = HashSet::new();
        for case in super::all() {
            assert!(seen.insert(case.id), "{} is there twice", case.id);
            assert!(case.id.contains('/') && !case.layers.is_empty(), "{}", case.id);
            assert!(case.reference.is_some(), "{} needs `.see`", case.id);
        }
    }

    #[test]
    fn the_docs_name_only_cases_that_exist() {
        let cases: Vec<_> = super::all().collect();
        let docs = [include_str!("../../../docs/threat-model.md"), include_str!("../../../docs/escape-suite.md")];
        let is_id =
            |word: &&str| word.split_once('/').is_some_and(|(class, _)| cases.iter().any(|case| case.class() == class));
        let named: Vec<_> = docs.iter().flat_map(|page| page.split('`')).filter(is_id).collect();
        assert!(named.len() > 50);
        for id in named {
            assert!(cases.iter().any(|case| case.id == id || id.ends_with('-') && case.id.starts_with(id)), "{id}");
        }
    }
}
