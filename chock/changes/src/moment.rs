//! Points in time that can be compared with a file's change time.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const NANOSECONDS: i64 = 1_000_000_000;

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(i64);

impl Moment {
    pub fn now() -> Self {
        Self::read(ClockId::Realtime)
    }

    /// A moment that no change will come after.
    #[must_use]
    pub fn in_a_century(self) -> Self {
        Self(self.0.saturating_add(100 * 365 * 86_400 * NANOSECONDS))
    }

    pub(crate) fn earlier_by(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_nanos().try_into().unwrap_or(i64::MAX)))
    }

    /// Returns once every later change to a file is sure to be stamped after this moment.
    ///
    /// The kernel stamps files from a clock that lags by up to one tick. Take the moment first, set the sandbox up,
    /// and call this just before it runs anything: by then the tick has usually passed.
    pub fn settle(self) {
        // Bounded, in case the clock was set back.
        for _ in 0..250 {
            if Self::read(ClockId::RealtimeCoarse) > self {
                return;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Whether a file stamped `stamp` may have changed after this moment.
    pub(crate) fn may_precede(self, stamp: Self) -> bool {
        // A stamp without a fraction comes from a filesystem that rounds down, by up to two seconds.
        let rounding = if stamp.0 % NANOSECONDS == 0 { 2 * NANOSECONDS } else { 0 };
        stamp.0.saturating_add(rounding) > self.0
    }

    pub(crate) fn nanoseconds(self) -> i64 {
        self.0
    }

    pub(crate) fn from_parts(seconds: i64, nanoseconds: i64) -> Self {
        Self(seconds.saturating_mul(NANOSECONDS).saturating_add(nanoseconds))
    }

    fn read(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self::from_parts(time.tv_sec, time.tv_nsec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rounded_stamp_counts_as_later() {
        let start = Moment::from_parts(100, 500);
        assert!(!start.may_precede(Moment::from_parts(100, 499)));
        assert!(start.may_precede(Moment::from_parts(100, 501)));
        assert!(start.may_precede(Moment::from_parts(99, 0)));
        assert!(!start.may_precede(Moment::from_parts(97, 0)));
    }
}
