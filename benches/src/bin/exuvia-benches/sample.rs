//! What one run of a job gave, and the summary of many.
//!
//! A job prints *readings*, lines such as `cycle_ns 1000 5213` whose last word is a number and whose
//! other words are its name, and at most one *answer*, a line with only a number.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::job::Metric;
use crate::process::Finished;

#[derive(Debug)]
pub(crate) struct Sample {
    pub(crate) wall_time: Duration,
    pub(crate) peak_bytes: u64,
    readings: HashMap<String, Vec<f64>>,
}

impl Sample {
    /// Fails unless the run printed exactly `answer`.
    pub(crate) fn new(run: &Finished, answer: Option<u64>) -> Result<Self> {
        let mut readings = HashMap::<_, Vec<_>>::new();
        let mut answers = Vec::new();
        for line in run.stdout.lines() {
            let unexpected = || format!("unexpected output {line:?}");
            match line.rsplit_once(' ') {
                Some((name, value)) => {
                    let value = value.parse().with_context(unexpected)?;
                    readings.entry(name.to_owned()).or_default().push(value);
                }
                None => answers.push(line.parse::<u64>().with_context(unexpected)?),
            }
        }
        let expected = answer.as_slice();
        ensure!(answers == expected, "wrong answer: {answers:?} instead of {expected:?}");
        Ok(Self { wall_time: run.wall_time, peak_bytes: run.peak_bytes, readings })
    }

    /// Adds the numbers of a JSON object to the readings.
    pub(crate) fn add_stats(&mut self, json: &str) -> Result<()> {
        let stats: HashMap<String, serde_json::Value> = serde_json::from_str(json)?;
        let numbers =
            stats.into_iter().filter_map(|(key, value)| Some((key, vec![value.as_f64()?])));
        self.readings.extend(numbers);
        Ok(())
    }

    pub(crate) fn values(&self, metric: &Metric) -> Result<Vec<f64>> {
        let named = |name| self.readings.get(name).with_context(|| format!("no reading of {name}"));
        Ok(match metric {
            Metric::WallTime => vec![self.wall_time.as_nanos() as f64],
            Metric::PeakMemory => vec![self.peak_bytes as f64],
            Metric::Readings(name) => named(name)?.clone(),
            Metric::FirstReading(name) => vec![named(name)?[0]],
            Metric::P99(name) => {
                let mut values = named(name)?.clone();
                values.sort_by(f64::total_cmp);
                vec![values[(99 * values.len()).div_ceil(100) - 1]]
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) count: usize,
    pub(crate) min: f64,
    pub(crate) lower_quartile: f64,
    pub(crate) median: f64,
    pub(crate) upper_quartile: f64,
    pub(crate) max: f64,
}

impl Summary {
    /// Quartiles are rounded outwards to a value that was seen, so that a few runs never look
    /// steadier than they were.
    pub(crate) fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        Some(Self {
            count: values.len(),
            min: values[0],
            lower_quartile: values[last / 4],
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            upper_quartile: values[last - last / 4],
            max: values[last],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(stdout: &str, answer: Option<u64>) -> Result<Sample> {
        let run = Finished { wall_time: Duration::ZERO, peak_bytes: 0, stdout: stdout.to_owned() };
        Sample::new(&run, answer)
    }

    #[test]
    fn readings_are_kept_in_order_under_their_whole_name() {
        let sample =
            sample("cycle_ns 10 900\ncycle_ns 1 5\ncycle_ns 10 2.5\n42\n", Some(42)).unwrap();
        let name = || "cycle_ns 10".to_owned();
        assert_eq!(sample.values(&Metric::Readings(name())).unwrap(), [900.0, 2.5]);
        assert_eq!(sample.values(&Metric::FirstReading(name())).unwrap(), [900.0]);
        assert!(sample.values(&Metric::Readings("cycle_ns".to_owned())).is_err());
    }

    #[test]
    fn p99_leaves_out_the_largest_hundredth() {
        for (count, p99) in [(1, 1.0), (99, 99.0), (101, 100.0), (300, 297.0)] {
            let stdout: String = (1..=count).rev().map(|n| format!("ns {n}\n")).collect();
            assert_eq!(
                sample(&stdout, None).unwrap().values(&Metric::P99("ns".to_owned())).unwrap(),
                [p99]
            );
        }
    }

    #[test]
    fn wrong_missing_or_repeated_answer_is_refused() {
        for stdout in ["41\n", "", "42\n42\n", "took 42\n", "42\nout of memory\n"] {
            assert!(sample(stdout, Some(42)).is_err(), "{stdout:?}");
        }
    }

    #[test]
    fn quartiles_of_a_few_values_span_them_all() {
        let quartiles = |values: &[f64]| {
            Summary::of(values.to_vec()).map(|s| [s.lower_quartile, s.median, s.upper_quartile])
        };
        assert_eq!(quartiles(&[]), None);
        assert_eq!(quartiles(&[9.0, 1.0, 2.0, 3.0]), Some([1.0, 2.5, 9.0]));
        assert_eq!(quartiles(&[9.0, 1.0, 2.0, 3.0, 4.0]), Some([2.0, 3.0, 4.0]));
    }
}
