//! Flow control for one connection. All byte counts wrap.

use std::collections::VecDeque;

use super::packet::Header;

/// Linux also charges each unread packet's bookkeeping to the window, and resets a connection that overruns it. So
/// there may be one unread packet for each this many bytes of window.
const WINDOW_BYTES_PER_PACKET: u32 = 1024;
const MAX_UNREAD_PACKETS: u32 = 256;

/// The guest's numbers cannot be true.
#[derive(Debug)]
pub(super) struct Violation;

#[derive(Debug, Default)]
pub(super) struct Credit {
    /// How much the monitor will hold for the host.
    window: u32,
    forwarded: u32,
    /// `forwarded`, as the guest last heard it.
    reported: u32,
    guest_window: u32,
    guest_forwarded: u32,
    sent: u32,
    /// Where each packet ends that the guest has yet to read.
    unread: VecDeque<u32>,
}

impl Credit {
    pub fn new(window: u32, guest_window: u32) -> Self {
        Self { window, guest_window, ..Self::default() }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// Takes in the numbers that every packet carries.
    pub fn hear(&mut self, header: &Header) -> Result<(), Violation> {
        let progress = header.forwarded.wrapping_sub(self.guest_forwarded);
        if progress > self.sent.wrapping_sub(self.guest_forwarded) {
            // Two of the guest's processors can queue their packets out of order, so an older count is no offence.
            let is_old = self.guest_forwarded.wrapping_sub(header.forwarded) <= self.guest_window;
            return if is_old { Ok(()) } else { Err(Violation) };
        }
        while self.unread.front().is_some_and(|end| end.wrapping_sub(self.guest_forwarded) <= progress) {
            self.unread.pop_front();
        }
        (self.guest_window, self.guest_forwarded) = (header.window, header.forwarded);
        Ok(())
    }

    /// Puts the monitor's numbers on a packet, and counts its payload as sent.
    pub fn stamp(&mut self, header: Header) -> Header {
        if header.len > 0 {
            self.sent = self.sent.wrapping_add(header.len);
            self.unread.push_back(self.sent);
        }
        self.reported = self.forwarded;
        Header { window: self.window, forwarded: self.forwarded, ..header }
    }

    /// How many bytes the guest can take now.
    pub fn available(&self) -> u32 {
        let packets = (self.guest_window / WINDOW_BYTES_PER_PACKET).clamp(1, MAX_UNREAD_PACKETS);
        if self.unread.len() >= packets as usize {
            return 0;
        }
        self.guest_window.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded))
    }

    #[expect(clippy::cast_possible_truncation, reason = "the count wraps")]
    pub fn note_forwarded(&mut self, count: usize) {
        self.forwarded = self.forwarded.wrapping_add(count as u32);
    }

    /// Linux sends no more than the smaller of the two windows, so that is the one that must not run out.
    pub fn is_report_due(&self) -> bool {
        self.forwarded.wrapping_sub(self.reported) > self.window.min(self.guest_window) / 2
    }
}
