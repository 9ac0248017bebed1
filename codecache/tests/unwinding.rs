//! Panics through bodies, with whichever unwinder is loaded. `.ci/unwinders` runs this with each.

// `cache/windows` has those for function tables.
#![cfg(unix)]

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use codecache::{CodeCache, Config, Entry, Error, Landing, Symbol, Walker};
use testkit::host::code as host;
use testkit::landing::{LandingHost, landing, with_arguments};

type Callback = extern "C-unwind" fn();
/// Calls its argument.
type Function = extern "C-unwind" fn(Callback);

/// A function with a frame of `frame` bytes, a multiple of 16 below 112. Rules for another size
/// would lose the return address.
#[cfg(target_arch = "x86_64")]
mod code {
    /// Alignments, the return column, and the rules on entry.
    pub(crate) const COMMON: (&[u8], &[u8]) = (&[1, 0x78, 16], &[0x0c, 7, 8, 0x90, 1]);

    /// The code and its rules.
    pub(crate) fn function(frame: u8, padding: usize) -> (Vec<u8>, Vec<u8>) {
        let (enter, leave) = ([0x48, 0x83, 0xec, frame - 8], [0x48, 0x83, 0xc4, frame - 8, 0xc3]);
        let code = [&enter[..], &vec![0x90; 4 * padding], &[0xff, 0xd7], &leave].concat();
        (code, vec![0x44, 0x0e, frame])
    }
}

#[cfg(target_arch = "aarch64")]
mod code {
    pub(crate) const COMMON: (&[u8], &[u8]) = (&[4, 0x78, 30], &[0x0c, 31, 0]);

    pub(crate) fn function(frame: u8, padding: usize) -> (Vec<u8>, Vec<u8>) {
        let words = u32::from(frame / 8);
        let enter = 0xa980_7bfd | (128 - words) << 15; // stp x29, x30, [sp, #-frame]!
        let leave = [0xd63f_0000, 0xa8c0_7bfd | words << 15, 0xd65f_03c0]; // blr x0; ldp; ret
        let code = [&[enter][..], &vec![0xd503_201f; padding], &leave].concat();
        let rules = vec![0x41, 0x0e, frame, 0x9d, frame / 8, 0x9e, frame / 8 - 1];
        (code.into_iter().flat_map(u32::to_le_bytes).collect(), rules)
    }
}

unsafe extern "C" {
    fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const u8;
    fn _Unwind_GetRegionStart(context: *mut ()) -> usize;
    fn _Unwind_GetLanguageSpecificData(context: *mut ()) -> usize;
}

fn is_known(pc: usize) -> bool {
    // SAFETY: `pc` is only compared, and `bases` has room for the three addresses that are written.
    !unsafe { _Unwind_Find_FDE(pc, &mut [0; 3]) }.is_null()
}

thread_local! {
    /// The function and the landing pads that `personality` was last asked about.
    static ASKED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

extern "C" fn personality(_: i32, _: i32, _: u64, _: *mut (), context: *mut ()) -> i32 {
    const CONTINUE_UNWIND: i32 = 8;
    // SAFETY: the unwinder gave us the context.
    ASKED.set(unsafe {
        (_Unwind_GetRegionStart(context), _Unwind_GetLanguageSpecificData(context))
    });
    CONTINUE_UNWIND
}

#[derive(Clone, Copy)]
struct Shape {
    frame: u8,
    padding: usize,
    /// If there is one, the function has a personality too.
    landing_pads: Option<usize>,
}

impl Shape {
    const SMALL: Self = Self { frame: 16, padding: 0, landing_pads: None };

    fn random(random: &mut fastrand::Rng) -> Self {
        let longest = if random.u8(..50) == 0 { 3000 } else { 150 };
        Self { frame: 16 * random.u8(1..7), padding: random.usize(..longest), landing_pads: None }
    }

    /// Adds a common entry and a description of this function at `start`.
    fn describe(self, start: usize, section: &mut Vec<u8>) {
        let (code, rules) = code::function(self.frame, self.padding);
        describe(start..start + code.len(), &rules, self.landing_pads, section);
    }
}

fn describe(
    code: std::ops::Range<usize>,
    rules: &[u8],
    landing_pads: Option<usize>,
    section: &mut Vec<u8>,
) {
    let routine = (personality as *const ()).addr().to_le_bytes();
    let (letters, common_data, data) = match landing_pads {
        Some(pads) => (
            &b"zPL\0"[..],
            [&[10, 0], &routine[..], &[0]].concat(),
            [&[8], &pads.to_le_bytes()[..]].concat(),
        ),
        None => (&b"\0"[..], vec![], vec![]),
    };
    let mut add = |mut entry: Vec<u8>| {
        entry.resize((entry.len() + 4).next_multiple_of(8) - 4, 0);
        section.extend([&(entry.len() as u32).to_le_bytes()[..], &entry].concat());
        entry.len() as u32 + 4
    };
    let (factors, on_entry) = code::COMMON;
    let back = 4 + add([&[0, 0, 0, 0, 1], letters, factors, &common_data, on_entry].concat());
    let (start, len) = (code.start.to_le_bytes(), code.len().to_le_bytes());
    add([&back.to_le_bytes()[..], &start, &len, &data, rules].concat());
}

fn cache(capacity: usize) -> CodeCache {
    let mut config = Config::default();
    (config.capacity, config.threshold) = (capacity, None);
    config.walker = Walker::Bracketed;
    config.deadline *= 20;
    CodeCache::new(config).unwrap()
}

/// Makes one body of these functions, and gives their addresses.
fn define(cache: &CodeCache, entry: &Entry<Function>, shapes: &[Shape]) -> Vec<usize> {
    try_define(cache, entry, shapes).unwrap()
}

fn try_define(
    cache: &CodeCache,
    entry: &Entry<Function>,
    shapes: &[Shape],
) -> Result<Vec<usize>, Error> {
    let codes: Vec<_> = shapes.iter().map(|it| code::function(it.frame, it.padding).0).collect();
    let mut region = cache.reserve(codes.concat().len(), 16).unwrap();
    region.write(0, &codes.concat()).unwrap();
    let (mut symbol, mut starts, mut next) = (Symbol::new("f"), Vec::new(), region.address().0);
    for (shape, code) in shapes.iter().zip(codes) {
        shape.describe(next, &mut symbol.eh_frame);
        starts.push(next);
        next += code.len();
    }
    symbol.eh_frame.extend([0; 4]);
    region.describe(symbol);
    // SAFETY: the code begins with a `Function`, and the section is true of it.
    unsafe { cache.publish(entry, region) }.map(|_| starts)
}

extern "C-unwind" fn throw() {
    panic::resume_unwind(Box::new(()))
}

fn panic_through(cache: &CodeCache, entry: &Entry<Function>) {
    let call = |carrier| panic::catch_unwind(AssertUnwindSafe(|| entry.call(carrier, (throw,))));
    assert!(cache.attach(call).unwrap().is_err());
}

/// For a function in the current body of `entry`.
fn panic_through_address(cache: &CodeCache, entry: &Entry<Function>, start: usize) {
    let _pin = entry.pin().unwrap();
    // SAFETY: `define` put a `Function` there, and the pin keeps it.
    let function = unsafe { std::mem::transmute::<usize, Function>(start) };
    assert!(cache.attach(|_| panic::catch_unwind(|| function(throw))).unwrap().is_err());
}

/// Redefines random functions in other shapes, and panics through new and old ones.
fn churn(cache: &CodeCache, functions: usize, rounds: usize) {
    let mut random = fastrand::Rng::with_seed(rounds as u64);
    let entries: Vec<_> = (0..functions).map(|_| cache.entry()).collect();
    for round in 0..rounds {
        let index = if round < functions { round } else { random.usize(..functions) };
        define(cache, &entries[index], &[Shape::random(&mut random)]);
        panic_through(cache, &entries[index]);
        panic_through(cache, &entries[random.usize(..functions.min(round + 1))]);
        if round % 16 == 0 {
            cache.reclaim().unwrap();
        }
    }
}

#[test]
fn panic_passes_through_each_body_at_a_reused_address() {
    churn(&cache(1 << 20), 20, 3000);
}

#[test]
fn panic_passes_through_caches_that_take_each_others_addresses() {
    let (mut random, mut caches) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..60 {
        let cache = cache(random.usize(40..200) << 12);
        let entries: Vec<_> = (0..35).map(|_| cache.entry()).collect();
        for entry in &entries {
            define(&cache, entry, &[Shape { padding: random.usize(900..1100), ..Shape::SMALL }]);
            panic_through(&cache, entry);
        }
        caches.push((cache, entries));
        if caches.len() > 4 {
            caches.swap_remove(random.usize(..caches.len()));
        }
    }
}

#[test]
fn panics_go_on_while_another_thread_installs_and_frees_their_neighbours() {
    let (cache, done) = (cache(1 << 20), AtomicBool::new(false));
    let mut entries: Vec<_> = (0..40).map(|_| cache.entry()).collect();
    for (index, entry) in entries.iter().enumerate() {
        define(&cache, entry, &[Shape { padding: 40 * (index % 2), ..Shape::SMALL }]);
    }
    let mut index = 0;
    entries.retain(|_| {
        index += 1;
        index % 2 == 1
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                entries.iter().for_each(|entry| panic_through(&cache, entry));
            }
        });
        churn(&cache, 10, 1500);
        done.store(true, SeqCst);
    });
}

#[test]
fn many_bodies_are_known_until_they_are_freed_in_any_order() {
    let (cache, mut random) = (cache(64 << 20), fastrand::Rng::with_seed(2));
    let entries = (0..5000).map(|_| cache.entry());
    let mut bodies: Vec<_> =
        entries.map(|it| (define(&cache, &it, &[Shape::SMALL])[0], it)).collect();
    random.shuffle(&mut bodies);
    for batch in bodies.chunks(50) {
        assert!(batch.iter().all(|&(start, _)| is_known(start)));
        panic_through(&cache, &batch[0].1);
        batch.iter().for_each(|(_, entry)| _ = entry.retire());
        assert_eq!(cache.reclaim().unwrap().freed, batch.len());
        assert!(!batch.iter().any(|&(start, _)| is_known(start)));
    }
}

#[test]
fn each_of_many_tiny_functions_in_one_body_has_its_own_rules() {
    let cache = cache(1 << 20);
    let shapes = (0..700).map(|index| Shape { frame: 16 * (1 + index % 6) as u8, ..Shape::SMALL });
    let entry = cache.entry();
    for start in define(&cache, &entry, &Vec::from_iter(shapes)) {
        panic_through_address(&cache, &entry, start);
    }
}

#[test]
fn body_that_the_unwinder_cannot_be_given_is_refused_whole() {
    let (cache, shapes) = (cache(1 << 20), [Shape { landing_pads: Some(1), ..Shape::SMALL }; 20]);
    let entry = cache.entry();
    let first = define(&cache, &entry, &[Shape::SMALL])[0];
    let before = cache.stats();
    match try_define(&cache, &entry, &shapes) {
        // LLVM's unwinder has no such limit.
        Ok(starts) => starts.into_iter().for_each(|it| panic_through_address(&cache, &entry, it)),
        Err(error) => {
            assert!(matches!(error, Error::Unwinding { .. }), "{error}");
            assert_eq!(
                (entry.cell().load().0, cache.stats().used_bytes),
                (first, before.used_bytes)
            );
            churn(&cache, 4, 20);
        }
    }
}

/// Gives a cache with one `LandingHost`, which has sites that no call returns to on either side of its own.
fn with_landing() -> (CodeCache, Entry<LandingHost>) {
    #[cfg(target_arch = "x86_64")]
    const RULES: &[u8] = &[0x41, 0x0e, 16, 0x86, 2, 0x02, 3, 0x0d, 6, 0x50, 0x0c, 7, 8];
    #[cfg(target_arch = "aarch64")]
    const RULES: &[u8] = &[0x41, 0x0e, 16, 0x9d, 2, 0x9e, 1, 0x02, 1, 0x0d, 29, 0x45, 0x0c, 31, 0];

    let mut config = Config::default();
    config.walker = Walker::Precise;
    let (cache, code) =
        (CodeCache::new(config).unwrap(), [host::UP_TO_THE_CALL, host::EPILOGUE].concat());
    let (entry, mut region) = (cache.entry(), cache.reserve(code.len(), 16).unwrap());
    region.write(0, &code).unwrap();
    let (mut symbol, mut landing) = (Symbol::new("f"), Landing::new(landing()));
    describe(
        region.address().0..region.address().0 + code.len(),
        RULES,
        Some(0x1000),
        &mut symbol.eh_frame,
    );
    symbol.eh_frame.extend([0; 4]);
    region.describe(symbol);
    landing.site(1, 0).site(host::UP_TO_THE_CALL.len(), 0).site(code.len(), 0);
    region.land_at(landing).unwrap();
    // SAFETY: it is a `LandingHost`, and the section is true of it.
    unsafe { cache.publish(&entry, region) }.unwrap();
    (cache, entry)
}

#[test]
fn panic_passes_through_an_evacuated_frame_but_not_its_landing_pads() {
    let (cache, entry) = with_landing();
    let work = || {
        assert_eq!((entry.invalidate().unwrap(), cache.reclaim().unwrap().freed), (1, 1));
        ASKED.set((0, 1));
        throw();
    };
    // SAFETY: the body is a `LandingHost`.
    let call =
        |carrier| unsafe { with_arguments(work, |_| unreachable!(), |it| entry.call(carrier, it)) };
    assert!(
        cache
            .attach(|carrier| panic::catch_unwind(AssertUnwindSafe(|| call(carrier))))
            .unwrap()
            .is_err()
    );
    assert_eq!(ASKED.get().1, 0);
}

/// The return addresses that a backtrace finds, as a panic hook's would.
#[expect(improper_ctypes, reason = "the list is only passed on")]
fn backtrace() -> Vec<usize> {
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            note: extern "C" fn(*mut (), &mut Vec<usize>) -> i32,
            to: &mut Vec<usize>,
        );
        fn _Unwind_GetIP(context: *mut ()) -> usize;
    }
    extern "C" fn note(context: *mut (), found: &mut Vec<usize>) -> i32 {
        // SAFETY: the unwinder gave us the context.
        found.push(unsafe { _Unwind_GetIP(context) });
        0
    }
    let mut found = Vec::new();
    // SAFETY: the callback takes this argument.
    unsafe { _Unwind_Backtrace(note, &mut found) };
    found
}

/// Blocks in a body, which another thread invalidates and tries to free. Says whether the frame then lands.
fn lands_after_blocking(then: fn()) -> thread::Result<bool> {
    let (cache, entry) = with_landing();
    let invalidate = || {
        // This makes a foreign fiber clean.
        cache.reclaim().unwrap();
        assert_eq!(entry.invalidate().unwrap(), 1);
        (cache.await_invalidations().unwrap(), cache.reclaim().unwrap().freed)
    };
    let wait = || {
        let mut outcome = None;
        let [before, after] = [false, true].map(|is_second| {
            if is_second {
                outcome = Some(thread::scope(|scope| scope.spawn(invalidate).join().unwrap()));
            }
            let found = backtrace().into_iter();
            Vec::from_iter(found.skip_while(|&pc| cache.lookup(codecache::CodeAddr(pc)).is_none()))
        });
        assert_eq!((outcome, &after), (Some((vec![], 0)), &before));
        assert!(after.len() > 2, "the backtrace has ended at the body: {after:x?}");
        then();
    };
    let mut has_landed = false;
    let work = || codecache::stackwalk::blocking(wait);
    // SAFETY: the body is a `LandingHost`.
    let mut call = |carrier| unsafe {
        with_arguments(work, |_| has_landed = true, |it| entry.call(carrier, it))
    };
    let outcome =
        cache.attach(|carrier| panic::catch_unwind(AssertUnwindSafe(|| call(carrier)))).unwrap();
    assert_eq!(cache.reclaim().unwrap().freed, 1);
    outcome.map(|_| has_landed)
}

fn on_the_thread_and_on_a_foreign_fiber(test: fn()) {
    test();
    corosensei::Coroutine::<(), (), _>::new(move |_, ()| test()).resume(());
}

#[test]
fn blocked_thread_can_take_backtraces_of_an_invalidated_frame_and_lands_as_it_wakes() {
    on_the_thread_and_on_a_foreign_fiber(|| assert!(lands_after_blocking(|| ()).unwrap()));
}

#[test]
fn panic_in_a_blocked_region_passes_through_its_invalidated_frame() {
    on_the_thread_and_on_a_foreign_fiber(|| {
        assert!(lands_after_blocking(|| throw()).unwrap_err().is::<()>())
    });
}

#[test]
fn personality_is_given_the_start_and_landing_pads_of_its_function() {
    let cache = cache(1 << 20);
    let entry = cache.entry();
    let shape = |padding| Shape { frame: 32, padding, landing_pads: Some(0x1000 + padding) };
    let shapes = [3000, 0, 1, 100].map(shape);
    for (start, shape) in define(&cache, &entry, &shapes).into_iter().zip(shapes) {
        panic_through_address(&cache, &entry, start);
        assert_eq!(ASKED.get(), (start, shape.landing_pads.unwrap()));
    }
}

/// Appends `address` in a `DW_EH_PE` encoding, to a section that lies at `place`.
fn push_address(section: &mut Vec<u8>, encoding: u8, address: usize, place: usize) {
    let base = if encoding & 0x10 == 0 { 0 } else { place + section.len() };
    let value = address.wrapping_sub(base).cast_signed();
    let digit = |index: usize| (value >> (7 * index)) as u8 & 0x7f | u8::from(index < 8) << 7;
    match encoding & 7 {
        1 => section.extend((0..9).map(digit)),
        format => section.extend(&value.to_le_bytes()[..[8, 0, 2, 4, 8][usize::from(format)]]),
    }
}

const FRAME: u8 = 48;
/// Where a body has the personality's address, its landing pads, and its section.
const SLOT: usize = 32;
const LANDING_PADS: usize = 40;
const SECTION: usize = 48;

/// What a linker leaves at `place` for the function at `start`, whose personality is found through `SLOT`.
fn linked_section(encoding: u8, start: usize, place: usize) -> Vec<u8> {
    let ((code, rules), (factors, on_entry)) = (code::function(FRAME, 0), code::COMMON);
    let mut section = Vec::new();
    push_address(&mut section, encoding, 0, 0);
    let size = section.len() as u8;
    let end_entry = |section: &mut Vec<u8>, at: usize| {
        section.resize(section.len().next_multiple_of(4), 0);
        let len = (section.len() - at - 4) as u32;
        section[at..][..4].copy_from_slice(&len.to_le_bytes());
    };
    section = [&[0; 8][..], b"\x01zPLR\0", factors, &[size + 3, encoding | 0x80]].concat();
    push_address(&mut section, encoding, start + SLOT, place);
    section.extend([&[encoding; 2], on_entry].concat());
    end_entry(&mut section, 0);

    let at = section.len();
    section.extend([0, at as u32 + 4].map(u32::to_le_bytes).as_flattened());
    push_address(&mut section, encoding, start, place);
    push_address(&mut section, encoding & 0x0f, code.len(), 0);
    section.push(size);
    push_address(&mut section, encoding, start + LANDING_PADS, place);
    // `DW_CFA_set_loc`, in place of the first instruction, has an encoded address too.
    section.push(0x01);
    push_address(&mut section, encoding, start + 4, place);
    section.extend(&rules[1..]);
    end_entry(&mut section, at);
    section
}

/// Gives the body's address. `describe` is given that, and may add to the bytes.
fn try_define_linked(
    cache: &CodeCache,
    entry: &Entry<Function>,
    describe: impl FnOnce(usize, &mut Symbol, &mut Vec<u8>),
) -> Result<usize, Error> {
    let (mut region, mut symbol) = (cache.reserve(256, 16).unwrap(), Symbol::new("f"));
    let (start, mut bytes) = (region.address().0, code::function(FRAME, 0).0);
    bytes.resize(SLOT, 0);
    bytes.extend([(personality as *const ()).addr(), 0].map(usize::to_le_bytes).as_flattened());
    describe(start, &mut symbol, &mut bytes);
    region.write(0, &bytes).unwrap();
    region.describe(symbol);
    // SAFETY: the code begins with a `Function`, and a section that is accepted is true of it.
    unsafe { cache.publish(entry, region) }.map(|_| start)
}

#[test]
fn section_works_in_each_encoding_whether_it_lies_in_the_body_or_elsewhere() {
    let cache = cache(1 << 20);
    let entry = cache.entry();
    for encoding in [0x00, 0x01, 0x04, 0x09, 0x0c, 0x10, 0x14, 0x19, 0x1a, 0x1b, 0x1c] {
        for is_in_the_body in [true, false] {
            let start = try_define_linked(&cache, &entry, |start, symbol, bytes| {
                let place = start + if is_in_the_body { SECTION } else { 0x4000 };
                symbol.eh_frame = linked_section(encoding, start, place);
                match is_in_the_body {
                    true => bytes.extend(&symbol.eh_frame),
                    false => symbol.eh_frame_address = Some(place),
                }
            });
            let start = start.unwrap_or_else(|error| panic!("encoding {encoding:#x}: {error}"));
            panic_through(&cache, &entry);
            assert_eq!(ASKED.get(), (start, start + LANDING_PADS), "encoding {encoding:#x}");
        }
    }
}

#[test]
fn unusable_section_is_refused_with_its_fault_unless_unwinding_is_off() {
    let mut config = Config::default();
    config.unwindable = false;
    let caches = [cache(1 << 20), CodeCache::new(config).unwrap()];
    // Offsets in a section with addresses of four bytes.
    let description = |section: &[u8]| 4 + usize::from(section[0]);
    type Spoil<'a> = &'a dyn Fn(&mut Vec<u8>, usize);
    let faults: [(&str, Spoil<'_>); 12] = [
        ("cut short", &|section, _| _ = section.pop()),
        ("64-bit", &|section, _| section[..4].fill(0xff)),
        ("version", &|section, _| section[8] = 2),
        ("unknown augmentation", &|section, _| section[11] = b'Q'),
        ("unknown format", &|section, _| section[24] = 0x17),
        ("neither absolute nor pc-relative", &|section, _| section[24] = 0x3b),
        ("indirectly", &|section, _| section[24] = 0x9b),
        ("no common entry", &|section, at| section[at + 4] += 4),
        ("does not describe it", &|section, at| section[at + 10] -= 1),
        ("past its end", &|section, at| section[at + 14] = 1),
        ("unknown instruction", &|section, at| section[at + 21] = 0x3f),
        ("not remembered", &|section, at| section[at + 21] = 0x0b),
    ];
    for (fault, spoil) in faults {
        let [refused, ignored] = caches.each_ref().map(|cache| {
            try_define_linked(cache, &cache.entry(), |start, symbol, bytes| {
                symbol.eh_frame = linked_section(0x1b, start, start + SECTION);
                let at = description(&symbol.eh_frame);
                spoil(&mut symbol.eh_frame, at);
                bytes.extend(&symbol.eh_frame);
            })
        });
        let error = refused.expect_err(fault);
        assert!(matches!(error, Error::Unwinding { .. }), "{error}");
        assert!(error.to_string().contains(fault), "{fault}: {error}");
        assert!(!is_known(ignored.unwrap()));
    }
}

#[test]
fn section_with_any_byte_changed_is_refused_or_taken_without_a_panic() {
    let (cache, mut random, mut refused) = (cache(1 << 20), fastrand::Rng::with_seed(3), 0);
    for round in 0..2000 {
        let outcome = try_define_linked(&cache, &cache.entry(), |start, symbol, bytes| {
            // A personality's address is left alone: no check can tell a wrong one, and LLVM's unwinder follows it.
            let spared = if round % 2 == 0 {
                Shape { frame: FRAME, ..Shape::SMALL }.describe(start, &mut symbol.eh_frame);
                0
            } else {
                symbol.eh_frame =
                    linked_section([0x00, 0x19, 0x1b][round % 3], start, start + SECTION);
                4 + usize::from(symbol.eh_frame[0])
            };
            let at = random.usize(spared..symbol.eh_frame.len());
            symbol.eh_frame[at] = random.u8(..);
            bytes.extend(&symbol.eh_frame);
        });
        refused += usize::from(outcome.is_err());
    }
    assert!((500..1900).contains(&refused), "{refused}");
    churn(&cache, 4, 20);
}

#[test]
fn child_unwinds_through_a_new_cache_while_it_keeps_the_inherited_one() {
    testkit::in_own_process(|| {
        let inherited = cache(1 << 20);
        let entry = inherited.entry();
        define(&inherited, &entry, &[Shape { frame: 96, padding: 5000, landing_pads: None }]);
        // SAFETY: the only other thread waits for this test, and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let passed = panic::catch_unwind(AssertUnwindSafe(|| {
                let new = cache(1 << 20);
                churn(&new, 20, 100);
                drop((entry, inherited));
                churn(&new, 20, 101);
            }));
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(passed.is_err().into()) };
        }
        let mut status = 0;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    });
}

#[test]
#[ignore = "needs .ci/unwinders, which names the library"]
fn the_named_unwinder_is_the_one_in_use() {
    let named = std::env::var("EXUVIA_UNWINDER").unwrap();
    // SAFETY: all zeros is a valid `Dl_info`, and on success its name is a C string.
    let library = unsafe {
        let mut found = std::mem::zeroed();
        assert_ne!(libc::dladdr(_Unwind_Find_FDE as *const _, &mut found), 0);
        std::ffi::CStr::from_ptr(found.dli_fname).to_str().unwrap()
    };
    assert!(library.contains(&named), "{library} is in use");
}
