//! The cache's operations from many threads at once, with threads and fibers that come and go, signals, forks and
//! unwinding.
//!
//! No reference can say what a race should give. So each call checks what holds under any schedule: no body was freed
//! under a frame that then returned to it, a frame lands if and only if it may, and its root has kept up with the
//! collector. At the end the cache must be empty.

mod actor;
mod fibers;
mod scene;
mod signals;

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use codecache::{Reclaimer, Stats, Walker};

use crate::Failure;
use actor::Actor;
use scene::Scene;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) reclaimer: Reclaimer,
    pub(crate) walker: Walker,
    pub(crate) seed: u64,
    /// How many there are at a time. Each is soon replaced.
    threads: u64,
    is_small: bool,
    allocates: bool,
    unwinds: bool,
    has_background: bool,
}

impl Mode {
    pub(crate) fn new(reclaimer: Reclaimer, walker: Walker, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let [is_small, allocates, unwinds, has_background] = [(); 4].map(|()| random.bool());
        let threads = random.u64(3..=20);
        Self { reclaimer, walker, seed, threads, is_small, allocates, unwinds, has_background }
    }
}

/// Once in a process, which it ends at the first failed check.
pub(crate) fn run(mode: Mode, time: Duration) -> Result<Stats, Failure> {
    // A panic could not pass the frames of most bodies, and other threads would wait for this one.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let (scene, end) = (&*Box::leak(Box::new(Scene::new(mode)?)), Instant::now() + time);
    signals::start(&scene.cache);
    let background =
        mode.has_background.then(|| scene.cache.reclaim_in_background()).transpose()?;

    // This thread never has the address of a body, which would keep that from the last cycle.
    let on_new_thread = |seed, life: fn(Actor<'_>)| {
        let thread = thread::spawn(move || {
            signals::accept();
            life(Actor::on_thread(scene, seed));
        });
        thread.join().unwrap();
    };
    on_new_thread(mode.seed, |mut actor| actor.fill_the_scene());
    thread::scope(|scope| {
        for line in 0..mode.threads {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(mode.seed << 8 | line);
                while Instant::now() < end {
                    on_new_thread(random.u64(..), |actor| actor.live());
                }
                scene.is_ending.store(true, SeqCst);
            });
        }
    });
    on_new_thread(mode.seed, |actor| actor.clear_the_scene());
    drop(background);

    scene.cache.reclaim()?;
    let (stats, left) = (scene.cache.stats(), scene.bodies_left());
    if left + stats.used_bytes + stats.pad_bytes + stats.summarised_stacks > 0 {
        return Err(
            format!("{left} bodies are left: {:?}, {stats:?}", scene.cache.retained()?).into()
        );
    }
    if scene.calls_past_a_free.load(SeqCst) == 0 {
        return Err("no call has lasted while a body was freed".into());
    }
    Ok(stats)
}
