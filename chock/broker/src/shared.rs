//! What all streams of one broker have in common.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use chock_policy::network::{Network, Port};

use crate::approval::Approval;
use crate::custody::Custody;
use crate::publish::Listeners;
use crate::{Decision, Outside};

pub(crate) struct Shared {
    pub network: Network,
    pub outside: Box<dyn Outside>,
    /// Says whether the decision is in the log.
    pub report: Box<dyn Fn(&Decision) -> bool + Send + Sync>,
    pub custody: Custody,
    pub published: BTreeMap<Port, Listeners>,
    pub proxy_authorization: Option<String>,
    pub approval: OnceLock<Approval>,
}
