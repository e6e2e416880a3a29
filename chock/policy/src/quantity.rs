//! Sizes, times and processor shares, as people write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::BadValue;

/// Splits `1.5 GiB` into thousandths (1500), and the rest (`GiB`).
fn leading_thousandths(text: &str) -> Option<(u128, &str)> {
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() > 3 || whole.len() + fraction.len() == 0 {
        return None;
    }
    let thousandths: u64 = format!("{whole}{fraction:0<3}").parse().ok()?;
    Some((thousandths.into(), rest.trim_start()))
}

pub(crate) fn count(text: &str, range: RangeInclusive<u32>) -> Result<u32, BadValue> {
    text.trim().parse().ok().filter(|count| range.contains(count)).ok_or_else(|| {
        let remedy = format!("write a whole number from {} to {}", range.start(), range.end());
        BadValue::new(format!("{text:?} is not a count in range"), remedy)
    })
}

/// A number of bytes. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    const UNITS: [(&str, u32); 4] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    const MOST: Self = Self::mebibytes(1 << 24);

    pub const fn mebibytes(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn bytes(self) -> u64 {
        self.0
    }

    pub(crate) fn at_least(self, least: Self) -> Result<Self, BadValue> {
        if self < least {
            return Err(BadValue::new(
                format!("{self} is too little to run anything"),
                format!("give {least} or more"),
            ));
        }
        Ok(self)
    }
}

impl FromStr for Size {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = |why: &str| BadValue::new(format!("{text:?} {why}"), "write a size such as \"512MiB\" or \"2g\"");
        let (thousandths, unit) = leading_thousandths(text.trim()).ok_or_else(|| bad("is not a size"))?;
        let shift = match unit.to_ascii_lowercase().as_str() {
            "" => return Err(bad("has no unit")),
            "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(bad("is not a size")),
        };
        let size = u64::try_from((thousandths << shift) / 1000).map(Self);
        size.ok().filter(|size| *size <= Self::MOST).ok_or_else(|| bad(&format!("is more than {}", Self::MOST)))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::UNITS.iter().find(|(_, shift)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((unit, shift)) => write!(f, "{}{unit}", self.0 >> shift),
            None => write!(f, "{}B", self.0),
        }
    }
}

/// How long a call may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timeout {
    milliseconds: u64,
}

impl Timeout {
    const UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    const MOST_MILLISECONDS: u64 = 365 * 86_400_000;

    pub(crate) const fn seconds(count: u64) -> Self {
        Self { milliseconds: count * 1000 }
    }

    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.milliseconds)
    }

    fn parse_duration(text: &str) -> Option<Duration> {
        // A bare number is seconds, as for timeout(1). The parser wants a digit before a decimal point.
        let unit = if text.chars().all(|it| it.is_ascii_digit() || it == '.') { "s" } else { "" };
        let zero = if text.starts_with('.') { "0" } else { "" };
        humantime::parse_duration(&format!("{zero}{text}{unit}")).ok()
    }
}

impl FromStr for Timeout {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        Self::parse_duration(&text.trim().to_ascii_lowercase())
            .and_then(|total| u64::try_from(total.as_millis()).ok())
            .filter(|total| (1..=Self::MOST_MILLISECONDS).contains(total))
            .map(|milliseconds| Self { milliseconds })
            .ok_or_else(|| {
                BadValue::new(format!("{text:?} is not a time from 1ms to 365d"), "write \"90s\", \"10m\" or \"1h30m\"")
            })
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, each) =
            Self::UNITS.into_iter().find(|(_, each)| self.milliseconds.is_multiple_of(*each)).unwrap_or(("ms", 1));
        write!(f, "{}{unit}", self.milliseconds / each)
    }
}

/// A share of the host's processors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus {
    thousandths: u32,
}

impl Cpus {
    pub(crate) const fn whole(count: u32) -> Self {
        Self { thousandths: count * 1000 }
    }

    pub const fn thousandths(self) -> u32 {
        self.thousandths
    }

    pub const fn rounded_up(self) -> u32 {
        self.thousandths.div_ceil(1000)
    }
}

impl FromStr for Cpus {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        leading_thousandths(text.trim())
            .filter(|(_, rest)| rest.is_empty())
            .and_then(|(thousandths, _)| u32::try_from(thousandths).ok())
            .filter(|thousandths| (10..=1_024_000).contains(thousandths))
            .map(|thousandths| Self { thousandths })
            .ok_or_else(|| {
                BadValue::new(format!("{text:?} is not a number of processors"), "write a number from 0.01 to 1024")
            })
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", f64::from(self.thousandths) / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_size_agree() {
        for text in ["512m", "512M", "512MiB", "512 MB", " 512mi ", "0.5g", ".5GiB", "524288k", "536870912B"] {
            assert_eq!(text.parse(), Ok(Size::mebibytes(512)), "{text}");
        }
    }

    #[test]
    fn a_doubtful_size_is_refused() {
        for text in ["", "512", "m", "-1m", "1,5g", "1.2.3g", "1e3m", "512 bits", "17t", "99999999999999999999g", "."] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn spellings_of_a_time_agree() {
        for text in ["5400", "5400s", "90m", "90 minutes", "1.5h", "1h30m", "1H 30M", "5400000ms"] {
            assert_eq!(text.parse::<Timeout>().unwrap().to_string(), "90m", "{text}");
        }
    }

    #[test]
    fn a_doubtful_time_is_refused() {
        for text in ["", "0", "0s", "1h30", "1:30", "soon", "-5s", "366d", "1y"] {
            assert!(text.parse::<Timeout>().is_err(), "{text}");
        }
    }

    #[test]
    fn processors_may_be_fractional() {
        let cpus: Cpus = "1.5".parse().unwrap();
        assert_eq!((cpus.thousandths(), cpus.rounded_up(), cpus.to_string().as_str()), (1500, 2, "1.5"));
        assert!("0".parse::<Cpus>().is_err());
        assert!("2 cores".parse::<Cpus>().is_err());
    }
}
