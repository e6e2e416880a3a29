//! Where the pages of a guest's memory or disk lie in a file of pages. A page that is not listed is zero.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// No page has a higher number, so no sum or byte offset overflows.
const MAX_PAGE: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub page: u64,
    pub count: u64,
    /// The first page's place in the file.
    pub stored: u64,
}

impl Extent {
    pub fn pages(&self) -> Range<u64> {
        self.page..self.page + self.count
    }
}

/// In order, and none overlaps another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Extent>")]
pub struct Extents(Vec<Extent>);

impl TryFrom<Vec<Extent>> for Extents {
    type Error = &'static str;

    fn try_from(extents: Vec<Extent>) -> Result<Self, Self::Error> {
        let is_sane = |it: &Extent| it.count > 0 && [it.page, it.count, it.stored].iter().all(|n| *n < MAX_PAGE);
        let is_sound = extents.iter().all(is_sane) && extents.is_sorted_by(|one, next| one.pages().end <= next.page);
        is_sound.then_some(Self(extents)).ok_or("the extents are out of order or out of range")
    }
}

/// Sorts ranges, and joins those that touch.
pub(crate) fn united(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        kept.end = if touches { kept.end.max(next.end) } else { kept.end };
        touches
    });
    ranges
}

/// What [`united`] ranges leave of `0..end`.
pub(crate) fn gaps(ranges: &[Range<u64>], end: u64) -> impl Iterator<Item = Range<u64>> {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
}

impl Extents {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Extent> {
        self.0.iter()
    }

    /// Adds a page after all the others.
    pub(crate) fn push(&mut self, new: Extent) {
        match self.0.last_mut() {
            Some(last) if last.pages().end == new.page && last.stored + last.count == new.stored => {
                last.count += new.count;
            }
            _ => self.0.push(new),
        }
    }

    /// The parts that lie in `pages`.
    pub(crate) fn within(&self, pages: Range<u64>) -> impl Iterator<Item = Extent> {
        let first = self.0.partition_point(|extent| extent.pages().end <= pages.start);
        self.0.iter().skip(first).take_while(move |extent| extent.page < pages.end).map(move |extent| {
            let page = extent.page.max(pages.start);
            Extent { page, count: extent.pages().end.min(pages.end) - page, stored: extent.stored + page - extent.page }
        })
    }

    /// With `new` in place of all that is in the [`united`] ranges `changed`.
    pub(crate) fn replacing(&self, changed: &[Range<u64>], new: Self) -> Self {
        let mut all: Vec<_> = gaps(changed, u64::MAX).flat_map(|gap| self.within(gap)).chain(new.0).collect();
        all.sort_unstable_by_key(|extent| extent.page);
        Self(all)
    }

    /// The pages that the two keep in different places.
    pub(crate) fn differences(&self, other: &Self) -> Vec<Range<u64>> {
        let mut bounds: Vec<_> = self.iter().chain(other.iter()).flat_map(|it| [it.page, it.pages().end]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        let spans = bounds.iter().zip(bounds.iter().skip(1)).map(|(start, end)| *start..*end);
        united(spans.filter(|span| self.within(span.clone()).next() != other.within(span.clone()).next()))
    }

    /// Whether a file of this length has all the pages.
    pub fn fit_in(&self, bytes: u64) -> bool {
        self.iter().all(|extent| extent.stored + extent.count <= bytes / super::PAGE_BYTES)
    }
}
