//! The built-in functions, shared by the interpreter and compiled code. Those in the table of
//! [`with_builtins`](crate::program::with_builtins) are called through [`Guest::switching`], and
//! only they may switch stacks.
//!
//! Those that park are inlined into their helper: each call level above a switch costs a parked
//! task stack space, and a mispredicted return when it wakes.

use std::time::{Duration, Instant};

use continuations::{Channel, CloseError};

use super::deferred::Deferred;
use super::{ContinuationSlot, DisplayValue, Fault, Guest, HandleKind, Outcome, Wait};
use crate::limits;
use crate::program::Template;
use crate::report::Error;

#[inline]
pub(crate) fn spawn(guest: &Guest, callee: i64, args: &[i64]) -> Outcome {
    let function = guest.callee(callee, args.len())?;
    let call = Deferred::new(guest, function, args);
    // SAFETY: a task starts on a fresh stack, and the scheduler is joined before the machine goes.
    let task = move || _ = unsafe { call.start(None) };
    // SAFETY: guest frames keep nothing of a thread's across a switch, and nothing reads a parked
    // task's stack.
    match unsafe { guest.machine().tasks.scheduler.spawn(function.id.0.into(), task) } {
        Ok(()) => Ok(0),
        Err(error) => Err(Fault::other(format!("cannot spawn: {error}"))),
    }
}

pub(crate) fn cont(guest: &Guest, callee: i64, args: &[i64]) -> Outcome {
    let call = Deferred::new(guest, guest.callee(callee, args.len())?, args);
    let tasks = &guest.machine().tasks;
    let (handle, slot) = (tasks.continuations)
        .allocate(tasks.carrier_number(), ContinuationSlot::default)
        .ok_or_else(|| too_many(HandleKind::Continuation, limits::CONTINUATIONS))?;
    slot.open(handle, &tasks.stacks, call)?;
    Ok(handle)
}

#[cold]
fn too_many(kind: HandleKind, limit: usize) -> Fault {
    Fault::other(format!("more live {kind}s than the limit of {limit}"))
}

pub(crate) fn print(guest: &Guest, template: &Template, values: &[i64]) -> Outcome {
    guest.check_running()?;
    if let Err(error) = guest.machine().output.write(&template.fill(values)) {
        guest.machine().end(Err(Error::Output(error)));
        return Err(Fault::Ended);
    }
    Ok(0)
}

// Channels.

pub(crate) fn chan(guest: &Guest, capacity: i64) -> Outcome {
    let limit = limits::CHANNEL_CAPACITY;
    if !(0..=limit as i64).contains(&capacity) {
        let message =
            format!("a channel's capacity is {capacity}, outside the limits of 0 to {limit}");
        return Err(Fault::other(message));
    }
    let tasks = &guest.machine().tasks;
    let (handle, channel) = (tasks.channels)
        .allocate(tasks.carrier_number(), || Channel::closed(&tasks.scheduler))
        .ok_or_else(|| too_many(HandleKind::Channel, limits::CHANNELS))?;
    channel.open(handle.cast_unsigned(), capacity as usize);
    Ok(handle)
}

#[inline(always)]
fn channel(guest: &Guest, handle: i64) -> Result<&Channel<i64>, Fault> {
    guest.machine().tasks.channels.get(handle).ok_or(Fault::NotA(HandleKind::Channel, handle))
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn send(guest: &Guest, handle: i64, value: i64) -> Outcome {
    let sent = channel(guest, handle)?.send_tagged(handle.cast_unsigned(), value);
    sent.map(|()| 0).map_err(|error| Fault::of_channel(error, Wait::Send, handle))
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn recv(guest: &Guest, handle: i64) -> Outcome {
    let received = channel(guest, handle)?.recv_tagged(handle.cast_unsigned());
    received.map_err(|error| Fault::of_channel(error, Wait::Receive, handle))
}

pub(crate) fn free(guest: &Guest, handle: i64) -> Outcome {
    let tasks = &guest.machine().tasks;
    if HandleKind::Channel.index(handle).is_some() {
        channel(guest, handle)?.close(handle.cast_unsigned()).map_err(|error| match error {
            CloseError::HasWaiters => Fault::other("cannot free a channel that has waiters"),
            _ => Fault::NotA(HandleKind::Channel, handle),
        })?;
        tasks.channels.release(tasks.carrier_number(), handle);
    } else if HandleKind::Continuation.index(handle).is_some() {
        continuation(guest, handle)?.close(handle)?;
        tasks.continuations.release(tasks.carrier_number(), handle);
    } else {
        let value = DisplayValue(handle);
        return Err(Fault::other(format!("{value} is not a live channel or continuation")));
    }
    Ok(0)
}

// Time and scheduling.

fn milliseconds(ms: i64) -> Duration {
    /// For ever, to a program, and still an `Instant` when added to now.
    const CENTURY_MS: i64 = 100 * 365 * 24 * 3600 * 1000;
    Duration::from_millis(ms.clamp(0, CENTURY_MS).cast_unsigned())
}

#[inline]
pub(crate) fn r#yield(guest: &Guest) -> Outcome {
    guest.machine().tasks.scheduler.yield_now();
    Ok(0)
}

#[inline]
pub(crate) fn sleep(guest: &Guest, ms: i64) -> Outcome {
    guest.machine().tasks.scheduler.sleep(milliseconds(ms)).map(|()| 0).map_err(|_| Fault::Ended)
}

pub(crate) fn block(guest: &Guest, ms: i64) -> Outcome {
    guest.machine().tasks.scheduler.block(milliseconds(ms)).map(|()| 0).map_err(|_| Fault::Ended)
}

pub(crate) fn spin(guest: &Guest, ms: i64) -> Outcome {
    let until = Instant::now() + milliseconds(ms);
    while Instant::now() < until {
        guest.check_running()?;
        guest.machine().inspections.answer();
        std::hint::spin_loop();
    }
    Ok(0)
}

pub(crate) fn nanos(guest: &Guest) -> Outcome {
    Ok(guest.machine().started.elapsed().as_nanos() as i64)
}

pub(crate) fn carrier(guest: &Guest) -> Outcome {
    Ok(guest.machine().tasks.carrier_number() as i64)
}

// Continuations.

#[inline]
fn continuation(guest: &Guest, handle: i64) -> Result<&ContinuationSlot, Fault> {
    guest
        .machine()
        .tasks
        .continuations
        .get(handle)
        .ok_or(Fault::NotA(HandleKind::Continuation, handle))
}

#[inline]
pub(crate) fn resume(guest: &Guest, handle: i64, value: i64) -> Outcome {
    continuation(guest, handle)?.resume(guest, handle, value)
}

#[inline]
pub(crate) fn suspend(guest: &Guest, value: i64) -> Outcome {
    let link = guest.link().ok_or_else(|| Fault::other("`suspend` outside a continuation"))?;
    Ok(link.suspend(value))
}

pub(crate) fn done(guest: &Guest, handle: i64) -> Outcome {
    Ok(continuation(guest, handle)?.is_finished(handle)?.into())
}

// Code.

pub(crate) fn compile(guest: &Guest, function: i64) -> Outcome {
    Ok(guest.machine().code.compile(guest.function(function)?).into())
}

pub(crate) fn recompile(guest: &Guest, function: i64) -> Outcome {
    Ok(guest.machine().code.recompile(guest.function(function)?, None).into())
}

pub(crate) fn redefine(guest: &Guest, function: i64, source: i64) -> Outcome {
    let (function, source) = (guest.function(function)?, guest.function(source)?);
    if function.arity != source.arity {
        return Err(Fault::other(format!(
            "cannot redefine `{}`, of arity {}, as `{}`, of arity {}",
            function.name, function.arity, source.name, source.arity
        )));
    }
    Ok(guest.machine().code.recompile(function, Some(source)).into())
}

pub(crate) fn invalidate(guest: &Guest, function: i64) -> Outcome {
    let function = guest.function(function)?;
    match guest.machine().invalidate(function) {
        Ok(()) => Ok(0),
        Err(error) => Err(Fault::other(format!("cannot invalidate `{}`: {error}", function.name))),
    }
}

/// A cycle that could not reach a carrier has freed nothing.
pub(crate) fn reclaim(guest: &Guest) -> Outcome {
    Ok(guest.machine().code.cache.reclaim().map_or(0, |cycle| cycle.freed as i64))
}

pub(crate) fn versions(guest: &Guest, function: i64) -> Outcome {
    Ok(guest.function(function)?.entry.versions() as i64)
}
