//! Measurements of the libraries. Each runs in a process of its own, so that the kernel's count of
//! its memory is its own, and prints [readings and an answer](crate::sample).

pub(crate) mod churn;
mod roots;
mod slices;
mod steps;

use std::hint::black_box;
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::{CodeCache, Config};
use continuations::Resumed;
use corosensei::CoroutineResult;
use cranelift_codegen::ir::{AbiParam, InstBuilder, types};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Module, default_libcall_names};
use exuvia_benches::{bare_counter, tracked_counter};
use stackwalk::Registry;

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Install, retire and reclaim bodies, on the workload of asmjit_churn.cpp
    Churn {
        bodies: NonZero<u64>,
        batch: NonZero<u16>,
        /// Leave cycles to the default threshold, and do not run one for each batch
        #[arg(long)]
        when_due: bool,
    },
    /// Redefine and call one Cranelift function
    Redefine { times: u32 },
    /// Resume a continuation that suspends at once
    TrackedSwitch { trips: NonZero<u64> },
    /// The same with a corosensei coroutine
    BareSwitch { trips: NonZero<u64> },
    /// Repeat one step, as c_api.c does from C
    Step { step: steps::Step, times: NonZero<u64> },
    /// Advance cycles in slices, over stacks that have all run
    Slices { stacks: usize, budget_micros: u64 },
    /// Scan parked tasks for a collector's roots
    Roots {
        tasks: usize,
        /// By stack maps, and not conservatively
        #[arg(long)]
        precise: bool,
    },
}

impl Probe {
    pub(crate) fn run(&self) -> Result<()> {
        match *self {
            Self::Churn { bodies, batch, when_due } => {
                churn::run(bodies.get(), batch.get().into(), when_due)
            }
            Self::Roots { tasks, precise } => roots::run(tasks, precise),
            Self::Step { step, times } => step.run(times.get()),
            Self::Redefine { times } => redefine(times),
            Self::TrackedSwitch { trips } => tracked_switch(trips.get()),
            Self::BareSwitch { trips } => {
                let mut counter = bare_counter();
                time_trips(trips.get(), |count| match counter.resume(count) {
                    CoroutineResult::Yield(count) | CoroutineResult::Return(count) => count,
                });
                Ok(())
            }
            Self::Slices { stacks, budget_micros } => {
                slices::run(stacks, Duration::from_micros(budget_micros))
            }
        }
    }
}

fn tracked_switch(trips: u64) -> Result<()> {
    let registry = Registry::new();
    let mut counter = tracked_counter(&registry)?;
    Ok(registry.attach(|carrier| {
        time_trips(trips, |count| match counter.resume(carrier, count) {
            Resumed::Suspended(count) | Resumed::Returned(count) => count,
        });
    })?)
}

#[inline(never)]
fn time_trips(trips: u64, mut trip: impl FnMut(u64) -> u64) {
    let began = Instant::now();
    let count = (0..black_box(trips)).fold(0, |count, _| trip(count));
    println!("trip_ns {}", began.elapsed().as_nanos() as f64 / trips as f64);
    println!("{count}");
}

/// The twin of `peers/cranelift_jit`. The cache has its default settings, so it reclaims unasked.
fn redefine(times: u32) -> Result<()> {
    let cache = CodeCache::new(Config::default())?;
    let mut module = CacheModule::new(CacheBuilder::new(&cache, default_libcall_names())?);
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    let mut signature = module.make_signature();
    signature.returns.push(AbiParam::new(types::I64));
    let id = module.declare_anonymous_function(&signature)?;

    let mut sum = 0;
    cache.attach(|_| -> Result<()> {
        for version in 0..i64::from(times) {
            context.func.signature = signature.clone();
            let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
            let block = builder.create_block();
            builder.switch_to_block(block);
            let value = builder.ins().iconst(types::I64, version);
            builder.ins().return_(&[value]);
            builder.seal_all_blocks();
            builder.finalize(module.target_config());
            module.define_function(id, &mut context)?;
            module.clear_context(&mut context);
            module.finalize_definitions()?;

            let code = module.get_finalized_function(id);
            // SAFETY: this is the signature that it was compiled with, and we are a carrier.
            sum += unsafe { std::mem::transmute::<*const u8, extern "C" fn() -> i64>(code) }();
        }
        Ok(())
    })??;
    ensure!(cache.stats().retired + 1 >= times.into(), "each definition retires the one before");
    println!("{sum}");
    Ok(())
}
