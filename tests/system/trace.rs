//! `--trace`, and the `Trace` observer behind it.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use exuvia::Trace;
use serde_json::Value;

use crate::live::{Live, eventually};
use crate::support::Script;

struct Events(Vec<Value>);

impl Events {
    fn parse(json: &[u8]) -> Self {
        let mut trace: Value = serde_json::from_slice(json).unwrap();
        Self(serde_json::from_value(trace["traceEvents"].take()).unwrap())
    }

    fn of(script: &Script) -> Self {
        Self::parse(&std::fs::read(script.path("trace.json")).unwrap())
    }

    fn named(&self, name: &str) -> Vec<&Value> {
        self.0.iter().filter(|event| event["name"] == name).collect()
    }

    fn sum(&self, name: &str, argument: &str) -> u64 {
        self.named(name).iter().map(|event| event["args"][argument].as_u64().unwrap()).sum()
    }

    fn track_of(&self, event: &Value) -> &Value {
        let names = self.named("thread_name");
        &names.iter().find(|name| name["tid"] == event["tid"]).unwrap()["args"]["name"]
    }
}

/// In nanoseconds.
fn span(event: &Value) -> (u64, u64) {
    let [start, len] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round() as u64);
    (start, start + len)
}

#[test]
fn timeline_agrees_with_the_statistics() {
    let script = Script::new(
        "fn busy(ready) { send(ready, 0); while 1 {} }
         fn f() {}
         fn main() {
            let ready = chan(1); spawn busy(ready); recv(ready);
            for i in 0..10 { recompile(f); reclaim(); }
         }",
    );
    for reclaimer in ["concurrent", "stop-the-world"] {
        let args = format!("--trace trace.json --carriers 1 --reclaim {reclaimer}");
        let (run, stats) = script.run_with_stats(&args);
        run.success();
        let events = Events::of(&script);
        assert_eq!(events.named("compile f").len(), 10);
        assert_eq!(events.named("install").len() as u64, stats["bodies_compiled"]);
        assert_eq!((events.sum("free", "bodies"), events.sum("cycle", "bodies freed")), (9, 9));
        assert_eq!(events.sum("cycle", "stacks walked"), stats["stacks_walked"]);

        let cycles = events.named("cycle");
        assert_eq!(cycles.len(), 10);
        for phases in ["handshake", "mark", "sweep"].map(|name| events.named(name)) {
            assert_eq!(phases.len(), 10);
            for (cycle, phase) in cycles.iter().zip(phases) {
                assert!(span(cycle).0 <= span(phase).0 && span(phase).1 <= span(cycle).1);
            }
        }

        let is_pause = |event: &&Value| event["name"].as_str().unwrap().ends_with(" pause");
        let mut pauses = events.0.iter().filter(is_pause);
        assert!(pauses.any(|pause| events.track_of(pause) == "carrier 1"));

        let occupancy = &events.named("cache occupancy").pop().unwrap()["args"];
        assert_eq!(
            occupancy["bytes"],
            events.sum("install", "bytes") - events.sum("free", "bytes")
        );
    }
}

#[test]
fn trace_is_whole_after_an_error() {
    for (source, args, status) in [
        ("fn main() { compile(main); 1 / 0; }", "", 1),
        ("fn main() { compile(main); recv(chan(0)); }", "", 1),
        ("fn main() {}", "--carriers 0", 2),
        ("fn main() {}", "--stats-json no/such/file", 2),
    ] {
        let script = Script::new(source);
        script.run(&format!("--trace trace.json {args}")).failed(status, "error");
        assert_eq!(Events::of(&script).named("install").len(), usize::from(status == 1));
    }
}

#[test]
fn trace_is_written_during_the_run_and_whole_after_ctrl_c() {
    let script = Script::new("fn main() { compile(main); print(1); sleep(1_000_000_000); }");
    let mut live = Live::start(&script, "--trace trace.json");
    live.prints("1");
    let so_far = || std::fs::read_to_string(script.path("trace.json")).unwrap();
    eventually(so_far, |text| text.contains("compile main"));
    live.signal(libc::SIGINT);
    assert_eq!(live.end().0, Some(130));
    assert_eq!(Events::of(&script).named("compile main").len(), 1);
}

#[test]
fn trace_that_cannot_be_written_is_an_error() {
    let script = Script::new("fn main() { print(1); }");
    let unopened = script.run("--trace no/such/file");
    unopened.failed(2, "cannot write no/such/file");
    assert_eq!(unopened.stdout, "");
    script.run("--trace /dev/full").failed(1, "cannot write /dev/full: No space left");
}

#[test]
fn stalled_output_holds_nobody_up_and_the_losses_are_counted() {
    struct Shared(Arc<Mutex<Vec<u8>>>);
    impl Write for Shared {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let (output, name) = (Arc::<Mutex<Vec<u8>>>::default(), "\"a\\\n");
    let stall = output.lock().unwrap();
    let trace = Trace::new(Shared(output.clone())).unwrap();
    (0..40_000).for_each(|_| trace.compiled(name, Instant::now()));
    drop(stall);
    trace.finish().unwrap();

    let events = Events::parse(&output.lock().unwrap());
    let lost = events.sum("events lost", "events");
    assert!(lost > 0);
    assert_eq!(events.named(&format!("compile {name}")).len() as u64 + lost, 40_000);
}
