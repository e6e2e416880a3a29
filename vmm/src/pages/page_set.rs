//! The pages that were written, in a form whose size follows their number.

use std::collections::BTreeMap;
use std::ops::Range;

use super::extents::united;

const WORD_PAGES: u64 = u64::BITS as u64;

#[derive(Debug, Default)]
pub(crate) struct PageSet(BTreeMap<u64, u64>);

impl PageSet {
    pub fn add(&mut self, mut pages: Range<u64>) {
        while !pages.is_empty() {
            let first = pages.start % WORD_PAGES;
            let count = (pages.end - pages.start).min(WORD_PAGES - first);
            *self.0.entry(pages.start / WORD_PAGES).or_default() |= u64::MAX >> (WORD_PAGES - count) << first;
            pages.start += count;
        }
    }

    /// `first` is a multiple of 64, and the page that the lowest bit stands for.
    pub fn add_bitmap(&mut self, first: u64, bitmap: Vec<u64>) {
        for (index, word) in (first / WORD_PAGES..).zip(bitmap).filter(|(_, word)| *word != 0) {
            *self.0.entry(index).or_default() |= word;
        }
    }

    pub fn ranges(&self) -> Vec<Range<u64>> {
        let runs = self.0.iter().flat_map(|(index, &word)| {
            let mut rest = word;
            std::iter::from_fn(move || {
                let first = (rest != 0).then(|| rest.trailing_zeros())?;
                let end = first + (rest >> first).trailing_ones();
                rest &= u64::MAX.checked_shl(end).unwrap_or(0);
                Some(index * WORD_PAGES + u64::from(first)..index * WORD_PAGES + u64::from(end))
            })
        });
        united(runs)
    }
}
