//! Quantities as people write them. An error says what to write instead.

use std::fmt;
use std::time::Duration;

/// Longer than any test, and short enough that adding it to a clock cannot overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 86_400);
const MAX_SIZE: u64 = 1 << 40;

/// `200ms`, `1.5 s`, `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let mut seconds = 0.0;
    let mut rest = text;
    loop {
        let (number, after) = leading_number(rest, text, "a duration, such as `200ms`")?;
        let (unit, after) = after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        let scale = match unit.trim().to_lowercase().as_str() {
            "us" | "µs" | "μs" => 1e-6,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hour" | "hours" => 3_600.0,
            "d" | "day" | "days" => 86_400.0,
            "" if number == 0.0 && after.is_empty() => 0.0,
            "" => return Err(format!("`{text}` needs a unit: write `{number}ms` or `{number}s`")),
            _ => return Err(format!("`{text}` has an unknown unit: use us, ms, s, m, h or d")),
        };
        seconds += number * scale;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    if seconds > MAX_DURATION.as_secs_f64() {
        return Err(format!("`{text}` is over the limit of 365d"));
    }
    Ok(Duration::from_nanos((seconds * 1e9).round() as u64))
}

/// A duration above zero.
pub fn period(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err(format!("`{text}` is no time at all: write more than zero")),
        period => Ok(period),
    }
}

/// A [`period`], or `None` for `forever`.
pub fn period_or_forever(text: &str) -> Result<Option<Duration>, String> {
    if text.trim().eq_ignore_ascii_case("forever") { Ok(None) } else { period(text).map(Some) }
}

/// `512`, `4KiB`, `1.5 MB`: a number of bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = leading_number(text, text, "a size, such as `4KiB`")?;
    let scale =
        byte_scale(unit).ok_or_else(|| format!("`{text}` has an unclear unit: use B, KB, KiB, MB, MiB, GB or GiB"))?;
    if scale == 1.0 && number.fract() != 0.0 {
        return Err(format!("`{text}` is not a whole number of bytes"));
    }
    match (number * scale).round() as u64 {
        bytes @ ..=MAX_SIZE => Ok(bytes),
        _ => Err(format!("`{text}` is over the limit of 1024GiB")),
    }
}

/// `64KiB/s`, `10 Mbit/s`: bytes per second.
pub fn byte_rate(text: &str) -> Result<u64, String> {
    let (number, unit) = leading_number(text, text, "a rate, such as `64KiB/s`")?;
    let unit = unit.replace(' ', "");
    let lower = unit.to_lowercase();
    let scale = match lower.as_str() {
        "bps" | "kbps" | "mbps" | "gbps" if unit.contains('B') => None,
        "bit/s" | "bps" => Some(0.125),
        "kbit/s" | "kbps" => Some(125.0),
        "mbit/s" | "mbps" => Some(125e3),
        "gbit/s" | "gbps" => Some(125e6),
        _ => unit.strip_suffix("/s").or(unit.strip_suffix("/S")).filter(|u| !u.is_empty()).and_then(byte_scale),
    };
    let scale =
        scale.ok_or_else(|| format!("`{text}` needs a clear unit: write `{number}KiB/s` or `{number}Mbit/s`"))?;
    match (number * scale).round() as u64 {
        0 => Err(format!("`{text}` is below 1B/s; to stop traffic, use `hang`")),
        rate @ ..=MAX_SIZE => Ok(rate),
        _ => Err(format!("`{text}` is over the limit of 1024GiB/s")),
    }
}

/// `100/s`, `30/min`: events per second.
pub fn frequency(text: &str) -> Result<f64, String> {
    let (number, unit) = leading_number(text, text, "a rate, such as `100/s`")?;
    let per = unit.strip_prefix('/').and_then(|unit| period(&format!("1{unit}")).ok());
    per.map(|per| number / per.as_secs_f64()).ok_or_else(|| format!("`{text}` needs a unit: write `{number}/s`"))
}

/// `10%`, as a fraction of one.
pub fn share(text: &str) -> Result<f64, String> {
    match leading_number(text, text, "a share, such as `10%`")? {
        (number @ ..=100.0, "%") => Ok(number / 100.0),
        (_, "%") => Err(format!("`{text}` is more than 100%")),
        (number @ ..=1.0, "") => Err(format!("`{text}` is ambiguous: write `{}` or `{number}%`", Percent(number))),
        (number, _) => Err(format!("`{text}` needs a percent sign: write `{number}%`")),
    }
}

/// A whole number, zero included.
pub fn whole(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a whole number, such as `100`"))
}

/// A whole number above zero.
pub fn count(text: &str) -> Result<u64, String> {
    match whole(text)? {
        0 => Err(format!("`{text}` is too few: write 1 or more")),
        count => Ok(count),
    }
}

fn byte_scale(unit: &str) -> Option<f64> {
    // `Mb` is megabits to a network engineer and megabytes to many others.
    if matches!(unit, "Kb" | "Mb" | "Gb") {
        return None;
    }
    Some(match unit.to_lowercase().as_str() {
        "" | "b" | "byte" | "bytes" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "kib" => 1024.0,
        "mib" => 1024.0 * 1024.0,
        "gib" => 1024.0 * 1024.0 * 1024.0,
        _ => return None,
    })
}

fn leading_number<'a>(part: &'a str, whole: &str, expected: &str) -> Result<(f64, &'a str), String> {
    let part = part.trim();
    let (digits, rest) = part.split_at(part.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(part.len()));
    if rest.starts_with(',') && !digits.is_empty() {
        return Err(format!("`{whole}` has a comma: write decimals with a point, and thousands without a separator"));
    }
    match digits.parse() {
        Ok(number) => Ok((number, rest.trim_start())),
        Err(_) if part.starts_with('-') => Err(format!("`{whole}` is negative; expected {expected}")),
        Err(_) => Err(format!("`{whole}` is not {expected}")),
    }
}

/// Shows a duration in the form that [`duration`] reads.
pub struct Time(pub Duration);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.as_secs(), self.0.subsec_nanos()) {
            (0, nanos) => write!(f, "{}ms", f64::from(nanos) / 1e6),
            (seconds, 0) if seconds % 3_600 == 0 => write!(f, "{}h", seconds / 3_600),
            (seconds @ 120.., 0) if seconds % 60 == 0 => write!(f, "{}m", seconds / 60),
            _ => write!(f, "{}s", self.0.as_nanos() as f64 / 1e9),
        }
    }
}

/// Shows a number of bytes in the form that [`size`] reads.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1_000_000, "MB"), (1 << 10, "KiB"), (1_000, "KB")];
        let fits = |(scale, _): &(u64, &str)| self.0 > 0 && self.0.is_multiple_of(*scale);
        let (scale, unit) = units.into_iter().find(fits).unwrap_or((1, "B"));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

/// Shows a fraction in the form that [`share`] reads.
pub struct Percent(pub f64);

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", (self.0 * 1e11).round() / 1e9)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn spacing_and_case_do_not_matter() {
        for text in ["1500ms", "1.5 s", " 1.5S ", "1s 500ms", "1.5\u{a0}seconds"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!(size("4 kib"), Ok(4096));
        assert_eq!(byte_rate("64 KiB / s"), Ok(65_536));
        assert_eq!(byte_rate("8Mbps"), Ok(1_000_000));
        assert_eq!(share("12.5 %"), Ok(0.125));
    }

    #[test]
    fn ambiguous_quantities_say_what_to_write() {
        for (error, mend) in [
            (duration("200").unwrap_err(), "`200ms` or `200s`"),
            (duration("1,5s").unwrap_err(), "with a point"),
            (duration("1 500ms").unwrap_err(), "needs a unit"),
            (duration("-1s").unwrap_err(), "negative"),
            (duration("9999999999999999999999d").unwrap_err(), "365d"),
            (share("0.1").unwrap_err(), "`10%` or `0.1%`"),
            (share("101%").unwrap_err(), "more than 100%"),
            (size("4K").unwrap_err(), "KiB"),
            (byte_rate("10Mb/s").unwrap_err(), "Mbit/s"),
            (byte_rate("64KiB").unwrap_err(), "64KiB/s"),
            (byte_rate("0B/s").unwrap_err(), "hang"),
        ] {
            assert!(error.contains(mend), "{error}");
        }
    }

    #[test]
    fn what_is_shown_reads_back() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..2_000 {
            let time = Duration::from_micros(rng.random_range(0..1_000) * 10u64.pow(rng.random_range(0..10)));
            assert_eq!(duration(&Time(time).to_string()), Ok(time));
            let bytes = rng.random_range(0..1_000u64) << rng.random_range(0..30);
            assert_eq!(size(&Size(bytes).to_string()), Ok(bytes));
        }
    }
}
