//! One stream, from its request to its record.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use chock_policy::network::{Destination, Host};
use chock_stream::{OPEN, Request, Socket, Traffic};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::shared::Shared;
use crate::{Carried, Decision, Fault, custody, inspect, route};

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// Reports its decision when dropped, so that a connection cut short by the sandbox's end is recorded too.
pub(crate) struct Record {
    shared: Arc<Shared>,
    pub decision: Decision,
    /// Once the connection has started.
    traffic: Option<Arc<Traffic>>,
}

impl Record {
    fn new(shared: &Arc<Shared>, to: Destination) -> Self {
        let decision = Decision { to: Some(to), ..Decision::default() };
        Self { shared: Arc::clone(shared), decision, traffic: None }
    }

    /// Reports the connection, and then tells the sandbox that it is open. No byte may pass unless both worked.
    async fn start(&mut self, mut inside: &Socket, outside: &Socket) -> bool {
        self.traffic = Some(Arc::clone(&outside.traffic));
        (self.shared.report)(&self.decision) && inside.write_u8(OPEN).await.is_ok()
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.decision.carried = self.traffic.as_ref().map(|it| Carried { sent: it.written(), received: it.read() });
        (self.shared.report)(&self.decision);
    }
}

pub(crate) async fn serve(shared: Arc<Shared>, inside: Socket) {
    let fault = match timeout(REQUEST_DEADLINE, Request::read(&inside)).await {
        Ok(Ok(Request::Connect(to))) => return connect(&shared, &inside, to).await,
        Ok(Ok(Request::Accept(port))) => match shared.published.get(&port) {
            Some(listeners) => {
                if let Some((outside, from)) = listeners.accept_for(&inside).await {
                    let mut record = Record::new(&shared, Destination { host: from.into(), port: port.get() });
                    (record.decision.published, record.decision.address) = (true, Some(from));
                    if record.start(&inside, &outside).await {
                        chock_stream::pump(&inside, &outside).await;
                    }
                }
                return;
            }
            None => format!("port {port} is not published"),
        },
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => error.to_string(),
        Ok(Err(_)) | Err(_) => "the stream gave no whole request".into(),
    };
    (shared.report)(&Decision { fault: Some(Fault::Malformed(fault)), ..Decision::default() });
}

/// The record is made before `inside` closes, so a command that sees its refusal ends after it is logged.
async fn connect(shared: &Arc<Shared>, inside: &Socket, to: Destination) {
    let mut record = Record::new(shared, to.clone());
    record.decision.fault = Some(Fault::failed("connect", "the sandbox ended first"));
    let connected = Box::pin(route::connect(shared, &to, &mut record.decision)).await;
    record.decision.fault = connected.as_ref().err().cloned();
    let Ok(mut outside) = connected else { return };
    // What a proxy was told is not the sandbox's traffic.
    outside.traffic = Arc::default();
    if !record.start(inside, &outside).await {
        return;
    }
    let carried = match (shared.custody.of(&to), &to.host) {
        (Some(host), _) => {
            let (shared, decision) = (Arc::clone(shared), record.decision.clone());
            let report = move |fault| _ = (shared.report)(&Decision { fault: Some(fault), ..decision.clone() });
            Box::pin(custody::serve(host, inside, outside, report)).await
        }
        (None, Host::Name(name)) if !name.is_localhost() => inspect::carry(inside, &outside, name).await,
        // A rule that names an address, or the host's loopback, grants whatever is served there.
        (None, _) => {
            chock_stream::pump(inside, &outside).await;
            Ok(())
        }
    };
    record.decision.fault = carried.err();
}
