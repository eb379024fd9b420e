//! The names by which rules speak of causes. A cause has one of its own, and may have others.

use reknit_protocol::{Cause, HangKind, Need, Source};

macro_rules! tags {
    ($cause:ident: $($variant:ident $name:literal $help:literal => $test:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Tag { $($variant,)* }

        impl Tag {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn help(self) -> &'static str {
                match self { $(Self::$variant => $help,)* }
            }

            pub fn fits(self, $cause: &Cause) -> bool {
                match self { $(Self::$variant => $test,)* }
            }
        }
    };
}

tags! { cause:
    Killed "killed" "Any signal has ended it" => matches!(cause, Cause::Killed { .. }),
    Crashed "crashed" "SIGSEGV, SIGABRT, SIGBUS, SIGILL or the like has" => cause.is_a_crash(),
    OutOfMemory "out_of_memory" "The kernel has killed it for lack of memory" => *cause == Cause::OutOfMemory,
    Exited "exited" "It has exited with a code other than 0" => matches!(cause, Cause::Exited { .. }),
    Exception "exception" "The same, with a traceback" => matches!(cause, Cause::Exited { raised: Some(_), .. }),
    DeviceError "device_error" "The exception tells of failing hardware" => cause.is_a_device_error(),
    LeftEarly "left_early" "It has exited with 0 while it was needed" => *cause == Cause::LeftEarly,
    Hung "hung" "It is frozen, deadlocked or busy" => matches!(cause, Cause::Hung(_)),
    Frozen "frozen" "Its process does not run" => hangs(cause, HangKind::Frozen),
    Deadlocked "deadlocked" "It is blocked, and uses no processor time" => hangs(cause, HangKind::Deadlocked),
    Busy "busy" "It uses processor time, and makes no progress" => hangs(cause, HangKind::Busy),
    SectionTimeout "section_timeout" "It has overrun a job.section" => matches!(cause, Cause::SectionTimeout { .. }),
    Unresponsive "unresponsive" "It has not answered a halt" => *cause == Cause::Unresponsive,
    Abandoned "abandoned" "It waits to meet a rank that has exited" => *cause == Cause::Abandoned,
    JoinTimeout "join_timeout" "A joiner has not reached the loop in time" => *cause == Cause::JoinTimeout,
    JoinRefused "join_refused" "A joiner cannot replay the set-up" => matches!(cause, Cause::JoinRefused { .. }),
    Stranded "stranded" "It cannot go on from where it stands" => matches!(cause, Cause::Stranded { .. }),
    NodeLost "node_lost" "Its node has died or is cut off" => matches!(cause, Cause::NodeLost(_)),
    Slow "slow" "It is a straggler" => matches!(cause, Cause::Slow { .. }),
    Corrupt "corrupt" "Its state differed from that of a majority" => matches!(cause, Cause::Corrupt { .. }),
    Unhealthy "unhealthy" "Anything that a source of health reports" => matches!(cause, Cause::Unhealthy(_)),
    Probe "probe" "One of the operator's probes has failed" => matches!(cause, Cause::Unhealthy(a) if a.source == Source::Probe),
    Xid "xid" "A GPU has reported an Xid" => matches!(cause, Cause::Unhealthy(a) if a.xid.is_some()),
    NeedsLook "needs_look" "A health issue that training can live with" => needs(cause, Need::Look),
    NeedsNewProcess "needs_new_process" "One that a new worker mends" => needs(cause, Need::NewProcess),
    NeedsQuarantine "needs_quarantine" "One that makes the node unfit while it lasts" => needs(cause, Need::Quarantine),
    NeedsReset "needs_reset" "One that a reset of the GPU mends" => needs(cause, Need::Reset),
    NeedsReboot "needs_reboot" "One that a reboot mends" => needs(cause, Need::Reboot),
}

fn hangs(cause: &Cause, kind: HangKind) -> bool {
    matches!(cause, Cause::Hung(hang) if hang.kind == kind)
}

fn needs(cause: &Cause, need: Need) -> bool {
    matches!(cause, Cause::Unhealthy(health_issue) if health_issue.need == need)
}
