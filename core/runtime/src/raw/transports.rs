//! A context's open TLs, and the choice among them for one call.

use tutti_component::{
    Activity, AlgorithmId, CallName, Collective, Completion, Error, Posted, Result, Status, TaskId, TeamId,
    Transport, bail,
};

use super::teams::Teams;
use crate::registry::Entry;

/// A team remembers which TLs know it in one word.
pub(super) const MAX_TRANSPORTS: usize = 64;

pub(super) struct OpenTransport {
    pub entry: &'static Entry,
    pub transport: Box<dyn Transport>,
    /// Its running tasks. A TL with none is not polled.
    pub running: usize,
}

/// The TL and algorithm that took a call.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub slot: usize,
    pub algorithm: AlgorithmId,
}

#[derive(Default)]
pub(super) struct Transports {
    pub open: Vec<OpenTransport>,
    /// Why each TL that should have opened did not.
    pub failures: Vec<String>,
}

/// Whether an error from `init` passes the call to the next candidate.
pub(super) fn declines(error: &Error) -> bool {
    matches!(error.status(), Status::NotSupported | Status::NotImplemented)
}

impl Transports {
    /// Offers a call to the team's TLs, best first, until one takes it.
    #[inline]
    pub fn init(
        &mut self,
        teams: &mut Teams,
        team: TeamId,
        task: TaskId,
        call: &Collective<'_>,
    ) -> Result<Choice> {
        let state = &teams[team];
        let mut known_to = state.known_to;
        let mut outcome = None;
        for candidate in state.selection.transports.candidates(call.kind, call.memory(), call.bytes) {
            let agreed = &state.group.transports[candidate.component as usize];
            let (slot, algorithm) = (agreed.slot, candidate.algorithm);
            let transport = &mut self.open[slot].transport;
            let mut attempt = || {
                if known_to & 1 << slot == 0 {
                    let settings = teams.config.settings_for(agreed.entry, &state.shape);
                    transport.create_team(&state.info(team), agreed.capabilities, &settings)?;
                    known_to |= 1 << slot;
                }
                transport.init(task, team, algorithm, call)
            };
            match attempt() {
                Err(error) if declines(&error) => {
                    tracing::debug!("{} declines {call}: {error}", agreed.entry)
                }
                result => {
                    outcome = Some(result.map(|()| Choice { slot, algorithm }));
                    break;
                }
            }
        }
        teams[team].known_to = known_to;
        outcome
            .unwrap_or_else(|| bail!(NotSupported, "no transport offers {call} on {} memory", call.memory()))
    }

    #[inline(always)]
    pub fn post(&mut self, slot: usize, task: TaskId, name: CallName, lingers: bool) -> Result<Posted> {
        let tl = &mut self.open[slot];
        let posted = if lingers {
            tl.transport.post_and_linger(task, name)?
        } else {
            tl.transport.post(task, name)?
        };
        tl.running += usize::from(posted == Posted::Running);
        Ok(posted)
    }

    #[inline]
    pub fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        let mut activity = Activity::Idle;
        for tl in self.open.iter_mut().filter(|tl| tl.running > 0) {
            let before = ended.len();
            if tl.transport.progress(ended) == Activity::Moved || ended.len() > before {
                activity = Activity::Moved;
            }
            tl.running -= ended.len() - before;
        }
        activity
    }
}
