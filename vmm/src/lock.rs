//! Taking a lock that the threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the machine, so a poisoned lock is only ever taken on the way out.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
