//! The models. In each, `f` is the function whose body the race must both keep and free.

mod calls;
mod carriers;
mod compact;
mod cycles;
mod dormant;
mod evacuation;
mod foreign;
mod holders;
mod hosts;
mod mounts;
mod patches;
mod roots;
mod unattached;
