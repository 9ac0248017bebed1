//! Numbers as people read them.

use crate::job::Unit;

/// With commas between thousands.
pub(crate) fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// To three significant digits.
pub(crate) fn significant(value: f64) -> String {
    let scientific = format!("{value:.2e}");
    let (_, exponent) = scientific.split_once('e').unwrap_or_default();
    let rounded: f64 = scientific.parse().unwrap_or(value);
    match usize::try_from(2 - exponent.parse().unwrap_or(0)) {
        Ok(decimals) => format!("{rounded:.decimals$}"),
        Err(_) => grouped(rounded as u64),
    }
}

/// A number that was chosen and not measured, such as a target or a tick.
pub(crate) fn exact(value: f64) -> String {
    if value.fract() == 0.0 { grouped(value as u64) } else { value.to_string() }
}

/// `value` in the largest multiple of `unit` that it fills, and that multiple's symbol.
pub(crate) fn scaled(mut value: f64, unit: Unit) -> (f64, &'static str) {
    let symbols = match unit {
        Unit::Nanoseconds => [" ns", " µs", " ms", " s"],
        Unit::Bytes => [" B", " kB", " MB", " GB"],
        Unit::Count => return (value, ""),
    };
    let mut step = 0;
    while value >= 999.5 && step + 1 < symbols.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    (value, symbols[step])
}

pub(crate) fn quantity(value: f64, unit: Unit) -> String {
    match scaled(value, unit) {
        (count, "") => exact(count),
        (value, symbol) => significant(value) + symbol,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits_at_any_size() {
        let shown = [0.0, 0.001234, 1.0, 9.996, 123.4, 123_456.0].map(significant);
        assert_eq!(shown, ["0.00", "0.00123", "1.00", "10.0", "123", "123,000"]);
        let times = [3.21, 999_999.0, 16e12].map(|nanos| quantity(nanos, Unit::Nanoseconds));
        assert_eq!(times, ["3.21 ns", "1.00 ms", "16,000 s"]);
    }
}
