//! The model's rules for who goes next: turns, latest values, the rate limit and the pause.

use crate::model::{Kept, Model, State};
use crate::options::Draft;

/// A restart may cost this much of the rate.
const NOTED_AHEAD_MS: u64 = 100;

#[derive(Clone, Default)]
pub struct Steering {
    pub is_paused: bool,
    /// Whether these rules are in force. A change of policy may make them differ from the declaration's.
    pub is_fair: bool,
    pub keeps_latest: bool,
    /// Each rank and tenant that has a message in line, in the order of their turns.
    pub turns: Vec<(u8, Option<u8>)>,
    /// Each key with when its last message joined.
    pub last_joins: Vec<(u8, u64)>,
    /// When a whole burst is allowed again, and what a restart will take that time to be.
    full_at: u64,
    noted: u64,
    pub replaced: u64,
}

impl Model {
    pub fn sorts(&self) -> bool {
        self.steering.is_fair || self.steering.keeps_latest
    }

    pub fn next_token(&self) -> Option<u64> {
        self.options
            .rate
            .map(|(interval, burst)| self.steering.full_at.saturating_sub(interval * (burst - 1)))
    }

    pub fn may_deliver(&self) -> bool {
        !self.steering.is_paused && self.next_token().is_none_or(|time| time <= self.now)
    }

    pub fn spend_token(&mut self) {
        let (Some((interval, _)), steering) = (self.options.rate, &mut self.steering) else { return };
        steering.full_at = steering.full_at.max(self.now) + interval;
        if steering.full_at > steering.noted {
            steering.noted = steering.full_at + NOTED_AHEAD_MS;
        }
    }

    /// The ready messages that `draft` would replace.
    pub fn replaced_by(&self, draft: &Draft) -> Vec<Kept> {
        let is_replaced = |kept: &Kept| {
            self.steering.keeps_latest && draft.value.is_some() && kept.draft.value == draft.value
        };
        self.ready().into_iter().filter(is_replaced).collect()
    }

    /// Drops what `draft` replaces, and returns the places that it may take.
    pub fn make_way(&mut self, draft: &Draft) -> Vec<(u8, u64)> {
        let old = self.replaced_by(draft);
        let last =
            draft.key.map(|key| self.steering.last_joins.iter().rfind(|it| it.0 == key).map(|it| it.1));
        old.iter().for_each(|kept| self.replace(kept.draft.id));
        old.iter()
            .filter(|kept| last.is_none_or(|last| last == Some(kept.joined)))
            .map(|kept| kept.place)
            .collect()
    }

    fn replace(&mut self, id: u64) {
        self.steering.replaced += 1;
        self.discard(id);
    }

    /// Gives a turn to each message in line that has none, oldest first.
    pub fn sort(&mut self) {
        while let Some(kept) = self.in_line().into_iter().find(|kept| self.sorts() && kept.tenant.is_none()) {
            self.sort_one(kept.draft.id);
        }
    }

    pub fn sort_one(&mut self, id: u64) {
        let kept = self.find(id).clone();
        let is_rival =
            |other: &Kept| other.is_listed && other.place.0 == kept.place.0 && other.draft.id != id;
        match self.replaced_by(&kept.draft).into_iter().find(is_rival) {
            Some(rival) if rival.joined > kept.joined => return self.replace(id),
            Some(rival) => self.replace(rival.draft.id),
            None => {}
        }
        let of_key =
            self.kept.iter().filter(|other| kept.draft.key.is_some() && other.draft.key == kept.draft.key);
        let tenant = { of_key }
            .find_map(|other| other.tenant)
            .unwrap_or(kept.draft.tenant)
            .filter(|_| self.steering.is_fair);
        (self.find(id).tenant, self.find(id).is_listed) = (Some(tenant), true);
        if !self.steering.turns.contains(&(kept.place.0, tenant)) {
            self.steering.turns.push((kept.place.0, tenant));
        }
    }

    /// The oldest message of the tenant whose turn it is, or without turns the first in line.
    pub fn in_turn(&mut self) -> Option<Kept> {
        self.forget_empty_tenants();
        let line = self.in_line();
        let turn =
            self.steering.turns.iter().find(|turn| Some(turn.0) == line.first().map(|first| first.place.0));
        line.iter().find(|kept| turn.is_none_or(|turn| kept.tenant == Some(turn.1))).cloned()
    }

    /// The message that was [in turn](Model::in_turn) leaves the line, and its tenant goes last.
    pub fn pass_turn(&mut self, id: u64) {
        let turn = self.find(id).tenant.take().map(|tenant| (self.find(id).place.0, tenant));
        self.steering.turns.sort_by_key(|other| Some(*other) == turn);
        self.forget_empty_tenants();
    }

    pub fn forget_empty_tenants(&mut self) {
        self.steering.turns.retain(|(rank, tenant)| {
            self.kept.iter().any(|it| it.place.0 == *rank && it.tenant == Some(*tenant))
        });
    }

    pub fn set_rules(&mut self, is_fair: bool, keeps_latest: bool) {
        (self.steering.is_fair, self.steering.keeps_latest, self.steering.turns) =
            (is_fair, keeps_latest, Vec::new());
        let parked: Vec<u64> =
            self.parked().iter().map(|kept| kept.draft.id).filter(|_| self.sorts()).collect();
        parked.into_iter().for_each(|id| self.find(id).reached = false);
        self.kept.iter_mut().for_each(|kept| (kept.tenant, kept.is_listed) = (None, false));
    }

    /// The declaration's rules hold again, and the turns start from the order in which the messages joined.
    pub fn restart_steering(&mut self) {
        self.set_rules(self.options.is_fair, self.options.values.is_some());
        let fill = self.options.rate.map_or(0, |(interval, burst)| interval * burst);
        (self.steering.full_at, self.steering.replaced) = (self.steering.noted.min(self.now + fill), 0);
        let mut joined = self.in_order(|kept| !matches!(kept.state, State::Delayed(_)));
        joined.sort_by_key(|kept| (kept.place.0, kept.joined));
        self.steering.last_joins =
            joined.iter().filter_map(|kept| Some((kept.draft.key?, kept.joined))).collect();
        self.end_retries();
        for Kept { draft, .. } in joined {
            if self.sorts() && self.find(draft.id).state == State::Ready {
                self.sort_one(draft.id);
            }
        }
    }
}
