//! The pprof format: the messages of its `profile.proto` that we fill in, compressed with gzip.

use std::collections::HashMap;
use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use prost::Message;

use super::samples::{Profile, Tier};

/// An index into [`Root::strings`].
type Text = i64;

#[derive(Message)]
struct Root {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<FunctionEntry>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: Text,
    #[prost(int64, tag = "2")]
    unit: Text,
}

#[derive(Message)]
struct Sample {
    /// Youngest frame first.
    #[prost(uint64, repeated, tag = "1")]
    location_ids: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<SampleLabel>,
}

#[derive(Message)]
struct SampleLabel {
    #[prost(int64, tag = "1")]
    key: Text,
    #[prost(int64, tag = "2")]
    value: Text,
}

/// The flags tell pprof that there is no binary to look names up in.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    file: Text,
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_files: bool,
    #[prost(bool, tag = "9")]
    has_lines: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct FunctionEntry {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: Text,
    #[prost(int64, tag = "4")]
    file: Text,
}

impl Root {
    fn text(&mut self, text: &str) -> Text {
        self.strings.push(text.into());
        self.strings.len() as Text - 1
    }

    fn new(profile: &Profile) -> Root {
        let mut root = Root::default();
        let [none, file] = ["", &profile.file].map(|text| root.text(text));
        let [count, cpu] = [("samples", "count"), ("cpu", "nanoseconds")]
            .map(|(kind, unit)| ValueType { kind: root.text(kind), unit: root.text(unit) });
        root.sample_types = vec![count, cpu];
        root.period_type = Some(cpu);
        root.period = profile.period.as_nanos() as i64;
        root.duration_nanos = profile.duration.as_nanos() as i64;
        root.mappings =
            vec![Mapping { id: 1, file, has_functions: true, has_files: true, has_lines: true }];

        // All ids start at 1.
        let mut function_ids = HashMap::new();
        for (id, site) in (1..).zip(&profile.sites) {
            let function_id = *function_ids.entry(&site.function).or_insert_with(|| {
                let (id, name) = (root.functions.len() as u64 + 1, root.text(&site.function));
                let file = if site.tier == Tier::Runtime { none } else { file };
                root.functions.push(FunctionEntry { id, name, file });
                id
            });
            let line = Line { function_id, line: site.line.unwrap_or(0).into() };
            root.locations.push(Location { id, mapping_id: 1, lines: vec![line] });
        }

        let key = root.text("tier");
        let tier_names = Tier::ALL.map(|tier| root.text(tier.name()));
        for (stack, &samples) in &profile.stacks {
            let tier = stack.last().map(|&youngest| profile.site(youngest).tier);
            let label = tier.map(|tier| SampleLabel { key, value: tier_names[tier as usize] });
            root.samples.push(Sample {
                location_ids: stack.iter().rev().map(|&site| u64::from(site) + 1).collect(),
                values: vec![samples as i64, profile.cpu_time(samples).as_nanos() as i64],
                labels: label.into_iter().collect(),
            });
        }
        root
    }
}

pub(super) fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let mut gzip = GzEncoder::new(out, Compression::default());
    gzip.write_all(&Root::new(profile).encode_to_vec())?;
    gzip.finish().map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::inspect::profile::samples::tests::example;

    #[test]
    fn samples_read_back_youngest_frame_first_with_their_cpu_time() {
        let (mut packed, mut bytes) = (Vec::new(), Vec::new());
        write(&example("a.exu"), &mut packed).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        let root = Root::decode(&bytes[..]).unwrap();

        let frame = |&id: &u64| {
            let line = &root.locations[id as usize - 1].lines[0];
            let name = root.functions[line.function_id as usize - 1].name;
            (root.strings[name as usize].as_str(), line.line)
        };
        let sample = &root.samples[1];
        let frames: Vec<_> = sample.location_ids.iter().map(frame).collect();
        assert_eq!(frames, [("work", 12), ("main", 3)]);
        assert_eq!(sample.values, [50, 500_000_000]);
        assert_eq!(root.strings[sample.labels[0].value as usize], "compiled");
        assert_eq!(root.functions.len(), 3);
    }
}
