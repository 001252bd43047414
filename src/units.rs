//! Quantities as people write them. An error says what to write instead.

use std::fmt;
use std::time::Duration;

/// Longer than any test, and short enough that adding it to a clock cannot overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 86_400);
const MAX_SIZE: u64 = 1 << 40;
const SECOND: u64 = 1_000_000_000;

/// `200ms`, `1.5 s`, `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let (mut whole_nanos, mut nanos, mut rest) = (0_u128, 0.0, text);
    loop {
        let (number, after) = leading_number(rest, text, "a duration, such as `200ms`")?;
        let (unit, after) = after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        let scale: u64 = match unit.trim().to_lowercase().as_str() {
            "us" | "µs" | "μs" => 1_000,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
            "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
            "h" | "hr" | "hour" | "hours" => 3_600 * SECOND,
            "d" | "day" | "days" => 86_400 * SECOND,
            "" if number == 0.0 && after.is_empty() => 0,
            "" => return Err(format!("`{text}` needs a unit: write `{number}ms` or `{number}s`")),
            _ => return Err(format!("`{text}` has an unknown unit: use us, ms, s, m, h or d")),
        };
        // The whole part is added apart, since a float cannot count a year in nanoseconds.
        whole_nanos += u128::from(number as u64) * u128::from(scale);
        nanos += number.fract() * scale as f64;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    match whole_nanos + nanos.round() as u128 {
        nanos if nanos <= MAX_DURATION.as_nanos() => Ok(Duration::from_nanos(nanos as u64)),
        _ => Err(format!("`{text}` is over the limit of 365d")),
    }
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

/// `64KiB/s`, `10 Mbit/s`, `100KB/min`: bytes per second.
pub fn byte_rate(text: &str) -> Result<u64, String> {
    let (number, unit) = leading_number(text, text, "a rate, such as `64KiB/s`")?;
    let unit = unit.replace(' ', "");
    let (amount, per) = match unit.to_lowercase().strip_suffix("bps").filter(|_| !unit.contains('B')) {
        Some(prefix) => (format!("{prefix}bit"), Some(1.0)),
        None => unit.split_once('/').map_or((String::new(), None), |(amount, per)| (amount.into(), seconds_in(per))),
    };
    let scale = match amount.to_lowercase().as_str() {
        "" => None,
        "bit" => Some(0.125),
        "kbit" => Some(125.0),
        "mbit" => Some(125e3),
        "gbit" => Some(125e6),
        _ => byte_scale(&amount),
    };
    let Some(exact) = scale.zip(per).map(|(scale, per)| number * scale / per) else {
        return Err(format!("`{text}` needs a clear unit and a time, as in `64KiB/s`, `10Mbit/s` or `100KB/min`"));
    };
    match exact.round() as u64 {
        0 => Err(format!("`{text}` is below 1B/s: to stop traffic use `hang`, and for single bytes use `drip`")),
        rate if (rate as f64 / exact - 1.0).abs() > 0.01 && rate <= MAX_SIZE => {
            Err(format!("`{text}` is not a whole number of bytes a second: write `{rate}B/s`, or use `drip`"))
        }
        rate @ ..=MAX_SIZE => Ok(rate),
        _ => Err(format!("`{text}` is over the limit of 1024GiB/s")),
    }
}

/// `100/s`, `30/min`, `100/10s`: events per second.
pub fn frequency(text: &str) -> Result<f64, String> {
    let (number, unit) = leading_number(text, text, "a rate, such as `100/s`")?;
    let per = unit.strip_prefix('/').and_then(seconds_in);
    per.map(|per| number / per)
        .ok_or_else(|| format!("`{text}` needs a time after a slash: write `{number}/s` or `{number}/min`"))
}

/// The time after the slash of a rate: `s`, `min` or `10s`.
fn seconds_in(per: &str) -> Option<f64> {
    let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
    period(&format!("{one}{per}")).ok().map(|per| per.as_secs_f64())
}

/// The same words mean the same in files, variables and queries.
pub fn boolean(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err(format!("`{text}` is neither `true` nor `false`")),
    }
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
    if matches!(unit, "Kb" | "Mb" | "Gb" | "Kib" | "Mib" | "Gib") {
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
    fn a_rate_may_be_per_any_time() {
        for (text, rate) in
            [("100/10s", 10.0), ("100 / 10 s", 10.0), ("30/min", 0.5), ("1/0.5s", 2.0), ("9/1m30s", 0.1)]
        {
            assert_eq!(frequency(text), Ok(rate), "{text}");
        }
        for (text, rate) in
            [("100KB/min", 1_667), ("1MiB/2s", 1 << 19), ("60 Mbit / MIN", 125_000), ("1KB/ms", 1_000_000)]
        {
            assert_eq!(byte_rate(text), Ok(rate), "{text}");
        }
        assert!(["100/10", "100/0s", "100/", "100/-1s"].iter().all(|text| frequency(text).is_err()));
        assert!(["100B/min", "100/s", "1Kib/s", "1MBps"].iter().all(|text| byte_rate(text).is_err()));
    }

    #[test]
    fn what_is_shown_reads_back() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..20_000 {
            let time = Duration::from_nanos(rng.random_range(0..1_000_000) * 10u64.pow(rng.random_range(0..10)));
            assert_eq!(duration(&Time(time).to_string()), Ok(time));
            let bytes = rng.random_range(1..1_000u64) << rng.random_range(0..30);
            assert_eq!(size(&Size(bytes).to_string()), Ok(bytes));
            assert_eq!(byte_rate(&format!("{}/s", Size(bytes))), Ok(bytes));
            let fraction = f64::from(rng.random_range(0..=1_000_000)) / 1e6;
            assert!((share(&Percent(fraction).to_string()).unwrap() - fraction).abs() < 1e-12);
        }
    }
}
