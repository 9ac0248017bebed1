//! Each planted bug must be caught by a model, for the right reason.
//!
//! A failed model ends its process, so each of these runs one in a child.

use stackwalk::planted::{Bug, VARIABLE};
use std::process::Command;

const FREED_UNDER_A_FRAME: &str = "live code was freed: body 1 has a frame";
const SECOND_FREED_UNDER_A_FRAME: &str = "live code was freed: body 2 has a frame";
const THIRD_FREED_UNDER_A_FRAME: &str = "live code was freed: body 3 has a frame";
const MISSED_AN_UNATTACHED_FRAME: &str = "a walk missed a frame of an unattached stack";
const DID_NOT_LAND: &str = "an invalidated frame went on";
const LANDED_AS_ANOTHER: &str = "has landed as Some(body 1)";
// Loom says where a cell was created only when it reports a data race on it.
const FREE_RACES_WITH_A_RETURN: &str = "created: tests/loom/src/harness/code.rs";
const WALK_RACES_WITH_THE_OWNER: &str = "created: stackwalk/src/stack/slot.rs";
const WALK_RACES_WITH_THE_CARRIER: &str = "created: stackwalk/src/registry/record.rs";
const MOVE_RACES_WITH_THE_CARRIER: &str = "created: tests/loom/src/models/roots.rs";

fn assert_caught(bug: Bug, model: &str, reason: &str) {
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", model])
        .env(VARIABLE, bug.name())
        .env("LOOM_LOCATION", "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stderr);
    println!("{}", report.trim());
    assert!(!child.status.success(), "{model} did not catch {bug:?}");
    assert!(report.contains(reason), "{model} failed, but not with `{reason}`");
}

macro_rules! caught {
    ($($test:ident: $bug:ident by $file:ident::$model:ident, $reason:ident;)*) => {$(
        #[test]
        fn $test() {
            let model = concat!("models::", stringify!($file), "::", stringify!($model));
            assert_caught(Bug::$bug, model, $reason);
        }
    )*};
}

caught! {
    skipping_unmounted_continuations_is_caught:
        SkipUnmounted by mounts::first_mount, FREED_UNDER_A_FRAME;
    missing_a_mount_in_progress_is_caught:
        MissMountInProgress by mounts::frame_older_than_a_continuation, FREED_UNDER_A_FRAME;
    skipping_the_carriers_own_stack_is_caught:
        SkipCarriersOwnStack by mounts::frame_older_than_a_continuation, FREED_UNDER_A_FRAME;
    reading_the_dirty_set_early_is_caught:
        ReadDirtySetEarly by mounts::first_mount, FREED_UNDER_A_FRAME;
    trusting_a_stale_summary_is_caught:
        TrustStaleSummary by mounts::remount_of_a_clean_continuation, FREED_UNDER_A_FRAME;
    clearing_dirty_outside_the_claim_is_caught:
        ClearDirtyOutsideClaim by cycles::two_cycles_in_a_row, FREED_UNDER_A_FRAME;
    dropping_the_mount_barrier_is_caught:
        DropMountBarrier by mounts::mount_barrier, FREE_RACES_WITH_A_RETURN;
    taking_candidates_late_is_caught:
        TakeCandidatesLate by cycles::concurrent_retirement, FREED_UNDER_A_FRAME;
    forgetting_a_released_pin_is_caught:
        ForgetReleasedPin by holders::pin_against_condemn, FREED_UNDER_A_FRAME;
    overlooking_a_holder_during_the_sweep_is_caught:
        OverlookLateHolder by holders::pin_between_the_slices_of_a_sweep, SECOND_FREED_UNDER_A_FRAME;
    weakening_the_state_word_is_caught:
        WeakenStateWord by mounts::first_mount, WALK_RACES_WITH_THE_OWNER;
    running_an_upcall_while_blocked_is_caught:
        UpcallStaysBlocked by hosts::upcall, WALK_RACES_WITH_THE_CARRIER;
    running_while_idle_is_caught:
        StayIdle by hosts::idle_thread_attaches, WALK_RACES_WITH_THE_CARRIER;
    forgetting_a_parked_fiber_is_caught:
        ForgetParkedFiber by hosts::foreign_fiber_parks, FREED_UNDER_A_FRAME;
    ending_the_outgoing_stack_is_caught:
        EndOutgoingStack by hosts::transfer, FREED_UNDER_A_FRAME;
    keeping_dirt_to_oneself_is_caught:
        KeepDirtToOneself by hosts::other_cache_cleans_a_stack, FREED_UNDER_A_FRAME;
    passing_the_backlog_at_the_barrier_is_caught:
        BarrierIgnoresBacklog by hosts::mount_of_a_stack_in_the_backlog, FREE_RACES_WITH_A_RETURN;
    mounting_without_diverting_is_caught:
        MountWithoutDiverting by evacuation::mount_of_a_summarised_stack, FREE_RACES_WITH_A_RETURN;
    diverting_under_an_unwinder_is_caught:
        DivertUnderAnUnwinder by evacuation::backtrace_of_a_blocked_thread, FREE_RACES_WITH_A_RETURN;
    waking_without_diverting_is_caught:
        WakeWithoutDiverting by evacuation::backtrace_of_a_blocked_thread, DID_NOT_LAND;
    diverting_by_an_old_seal_is_caught:
        DivertByAnOldSeal by evacuation::reused_address, LANDED_AS_ANOTHER;
    evacuating_in_the_open_cycle_is_caught:
        EvacuateAtOnce by evacuation::invalidation_between_slices, FREE_RACES_WITH_A_RETURN;
    forgetting_the_old_target_of_a_site_is_caught:
        ForgetOldTarget by patches::patch_against_a_cycle, FREE_RACES_WITH_A_RETURN;
    skipping_the_relinking_is_caught:
        SkipRelinking by patches::relinking_against_a_call, FREED_UNDER_A_FRAME;
    forgetting_a_stored_address_is_caught:
        ForgetStoredAddress by roots::address_moves_from_a_stack_to_the_heap, FREED_UNDER_A_FRAME;
    asking_the_heap_late_is_caught:
        AskTheHeapLate by roots::address_moves_from_the_heap_to_a_stack, FREE_RACES_WITH_A_RETURN;
    forgetting_what_dormant_carriers_hold_is_caught:
        ForgetDormantFrames by dormant::sleeps_through_a_cycle, FREED_UNDER_A_FRAME;
    waking_unaware_of_the_walk_is_caught:
        WakeUnawareOfTheWalk by dormant::wakes_and_mounts, WALK_RACES_WITH_THE_OWNER;
    leaving_dormant_carriers_undiverted_is_caught:
        LeaveDormantUndiverted by dormant::is_invalidated, DID_NOT_LAND;
    reading_threads_in_the_order_of_their_ids_is_caught:
        ReadThreadsInOrderOfIds by unattached::address_is_handed_to_a_new_thread_with_a_lower_id, MISSED_AN_UNATTACHED_FRAME;
    reading_a_late_thread_out_of_order_is_caught:
        ReadLateThreadsOutOfOrder by unattached::address_is_handed_on_by_a_thread_that_cannot_be_read_yet, MISSED_AN_UNATTACHED_FRAME;
    making_way_for_good_is_caught:
        MakeWayForGood by cycles::late_carrier_makes_way, WALK_RACES_WITH_THE_CARRIER;
    forgetting_what_helpers_leave_is_caught:
        ForgetWhatHelpersLeave by cycles::helper_marks_beside_a_mount, THIRD_FREED_UNDER_A_FRAME;
    exiting_without_waking_is_caught:
        ExitWithoutWaking by hosts::thread_ends_inside_its_scopes, WALK_RACES_WITH_THE_CARRIER;
    calling_without_a_fence_is_caught:
        CallWithoutAFence by calls::call_against_a_retirement, FREED_UNDER_A_FRAME;
    abandoning_the_call_of_a_fiber_is_caught:
        AbandonCallOfAFiber by calls::fiber_outlives_the_thread_that_began_its_call, FREED_UNDER_A_FRAME;
    forgetting_an_unseen_call_is_caught:
        ForgetUnseenCall by calls::call_goes_on_through_a_cell, FREED_UNDER_A_FRAME;
    sweeping_past_an_unseen_call_is_caught:
        SweepPastUnseenCall by roots::call_takes_a_callee_from_the_heap, FREED_UNDER_A_FRAME;
    giving_up_the_forking_chain_is_caught:
        GiveUpOwnChain by hosts::take_over_after_a_fork, FREED_UNDER_A_FRAME;
    reading_a_sleeper_that_wakes_is_caught:
        ReadSleeperThatWakes by unattached::sleeper_returns_into_the_code_and_calls_out_again, MISSED_AN_UNATTACHED_FRAME;
    trusting_a_sleeper_that_ran_is_caught:
        TrustSleeperThatRan by unattached::sleeper_enters_the_code_between_two_walks, MISSED_AN_UNATTACHED_FRAME;
    skipping_new_threads_is_caught:
        SkipNewThreads by unattached::address_is_handed_to_a_new_thread, MISSED_AN_UNATTACHED_FRAME;
    skipping_added_fibers_is_caught:
        SkipAddedFibers by unattached::sleeper_wakes_to_run_a_fiber, MISSED_AN_UNATTACHED_FRAME;
    reading_fibers_under_waking_threads_is_caught:
        ReadFibersUnderWakingThreads by unattached::sleeper_wakes_to_run_a_fiber, MISSED_AN_UNATTACHED_FRAME;
    overlooking_parked_pointers_is_caught:
        OverlookParkedPointers by foreign::later_range_against_a_mount, FREE_RACES_WITH_A_RETURN;
    keeping_summaries_without_pointers_is_caught:
        KeepSummariesWithoutPointers by foreign::first_range_against_a_mount, FREE_RACES_WITH_A_RETURN;
    trusting_old_summaries_at_the_barrier_is_caught:
        BarrierTrustsOldSummaries by foreign::first_range_against_a_mount, FREE_RACES_WITH_A_RETURN;
    scanning_without_stopping_is_caught:
        ScanWithoutStopping by roots::moving_scan_against_a_carrier, MOVE_RACES_WITH_THE_CARRIER;
}
