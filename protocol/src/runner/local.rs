//! What a runner knows of one of its workers.

use std::mem::discriminant;
use std::time::Duration;

use crate::{Holder, Notice, Section, Signal, Time};

/// How deep sections may nest.
pub const MAX_SECTION_DEPTH: usize = 64;

/// How long a worker has to leave a section that has run out while it waited for others.
const GRACE_AFTER_A_WAIT: Duration = Duration::from_secs(2);

/// A worker's last save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Save {
    NotAsked,
    /// It must end, or come further, by then.
    Due(Time),
    Over,
}

#[derive(Debug)]
pub(super) struct Local {
    pub(super) holder: Holder,
    pub(super) joiner: bool,
    /// As in `Place`.
    pub(super) ranks: u32,
    pub(super) connected: bool,
    /// It has connected, and gets its welcome when a record comes from another node.
    pub(super) needs_record: bool,
    /// It was signalled to end, so its news no longer counts.
    pub(super) ending: bool,
    pub(super) save: Save,
    /// The signal that waits for the end of its save.
    pub(super) owed: Option<Signal>,
    /// The newest of each kind of notice that stays true.
    pub(super) told: Vec<Notice>,
    barriers: u32,
    at_barrier: bool,
    sections: Vec<(Section, Option<Time>)>,
}

impl Local {
    pub(super) fn new(holder: Holder, joiner: bool, ranks: u32) -> Self {
        Self {
            holder,
            joiner,
            ranks,
            connected: false,
            needs_record: false,
            ending: false,
            save: Save::NotAsked,
            owed: None,
            told: Vec::new(),
            barriers: 0,
            at_barrier: false,
            sections: Vec::new(),
        }
    }

    pub(super) fn note(&mut self, notice: &Notice) {
        use Notice::{
            Broken, Closed, Entered, HoldsBack, Hosting, Progress, Ready, Saves, Started,
        };
        if matches!(
            notice,
            Started { .. }
                | Hosting(_)
                | Saves
                | Ready
                | Entered(_)
                | Closed
                | HoldsBack { .. }
                | Broken { .. }
                | Progress(_)
        ) {
            self.told.retain(|older| discriminant(older) != discriminant(notice));
            self.told.push(notice.clone());
        }
    }

    /// Whether it keeps checkpoints, and is in the loop where it would save one.
    pub(super) fn can_save(&self) -> bool {
        let has = |notice| self.told.contains(&notice);
        self.connected && !self.ending && has(Notice::Saves) && has(Notice::Ready)
    }

    pub(super) fn is_saving(&self) -> bool {
        matches!(self.save, Save::Due(_))
    }

    pub(super) fn set_aside(&mut self) {
        self.told.retain(|notice| !matches!(notice, Notice::Entered(_)));
        self.sections.clear();
    }

    /// For a joiner in set-up, how many barriers it has reached.
    pub(super) fn barriers(&self) -> Option<u32> {
        let in_set_up = self.joiner && !self.ending && !self.told.contains(&Notice::Ready);
        in_set_up.then_some(self.barriers)
    }

    pub(super) fn reach_barrier(&mut self) {
        self.barriers = self.barriers.saturating_add(1);
        self.at_barrier = true;
    }

    /// Whether it has waited at a barrier that the slowest joiner has now reached too.
    pub(super) fn pass_barrier(&mut self, slowest: Option<u32>) -> bool {
        self.barriers() <= slowest && std::mem::take(&mut self.at_barrier)
    }

    pub(super) fn enter_section(&mut self, section: Section, now: Time) {
        if self.sections.len() < MAX_SECTION_DEPTH {
            let deadline = section.timeout.and_then(|timeout| now.checked_add(timeout));
            self.sections.push((section, deadline));
        }
    }

    pub(super) fn leave_section(&mut self) {
        self.sections.pop();
    }

    pub(super) fn excuse(&mut self, now: Time) {
        let deadlines = self.sections.iter_mut().flat_map(|(_, deadline)| deadline);
        deadlines.for_each(|deadline| *deadline = (*deadline).max(now + GRACE_AFTER_A_WAIT));
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.sections.iter().filter_map(|(_, deadline)| *deadline).min()
    }

    /// A section whose time has run out. Each is given once.
    pub(super) fn overdue(&mut self, now: Time) -> Option<Section> {
        let mut sections = self.sections.iter_mut();
        sections.find_map(|(section, due)| due.take_if(|due| *due <= now).map(|_| section.clone()))
    }
}
