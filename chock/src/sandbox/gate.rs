//! The one way into a sandbox: a call starts only once it has been admitted here.

use std::sync::Arc;
use std::time::Duration;

use chock_audit::Subject;
use chock_broker::Answer;
use chock_policy::Approver;
use chock_wire::Call;

use super::shared::{Shared, lock};
use crate::approval;
use crate::error::{Error, ErrorKind, Result};

/// What a caller asks of one call. None of it widens the policy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// It counts where it is shorter than the policy's.
    pub timeout: Option<Duration>,
    /// The notes are for the agent, so they must not say what the host has.
    pub is_discreet: bool,
}

/// A call that the approver, if there is one, has allowed.
#[derive(Debug)]
pub struct Admitted {
    pub(super) call: Call,
    pub terms: Terms,
}

/// Apart from the sandbox, so that nobody has to hold that while a person thinks.
#[derive(Debug)]
pub struct Gate(pub(super) Arc<Shared>);

impl Gate {
    /// Where the questions go, if that is a prompt at which nobody is yet.
    pub fn reminder(&self) -> Option<&'static str> {
        let is_prompt = matches!(self.0.settings.approver(), Some((Approver::Prompt, _)));
        (is_prompt && !approval::prompt::is_attended(&self.0.stored))
            .then_some("this sandbox waits for approval; run `chock approve` in another terminal")
    }

    pub fn admit(&self, call: Call, is_withdrawn: &dyn Fn() -> bool) -> Result<Admitted> {
        if let Some((approver, _)) = self.0.settings.approver() {
            let closed = || lock(&self.0.calls).closed.clone();
            closed().map_or(Ok(()), Err)?;
            let subject = Subject {
                args: call.args.iter().map(|argument| argument.as_os_str().into()).collect(),
                directory: Some(call.directory.as_os_str().into()),
                variables: call.environment.iter().map(|(name, _)| name.as_os_str().into()).collect(),
                ..Subject::default()
            };
            if let Answer::Deny(reason) | Answer::Failed(reason) =
                self.0.ask(approver, subject, &|| is_withdrawn() || closed().is_some())
            {
                return Err(Error::new(ErrorKind::Denied, format_args!("refused the call: {reason}")));
            }
        }
        Ok(Admitted { call, terms: Terms::default() })
    }
}
