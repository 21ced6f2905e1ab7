//! The steps of somebody on call: pausing, changing a policy, and finding, removing and redriving messages.

use leveret::internals::engine::{Conditions, Field, Purpose, Report, Search, block_on};
use leveret::{ErrorKind, MessageState};

use crate::model::{Kept, State};
use crate::options::id_of;
use crate::run::{Run, check};

fn state_of(kept: &Kept) -> MessageState {
    match kept.state {
        State::Ready => MessageState::Ready,
        State::Out => MessageState::Unacked,
        State::Delayed(_) | State::Retrying(_) => MessageState::Delayed,
    }
}

impl Run {
    pub fn pause(&mut self) {
        let is_paused = self.random.u8(..3) == 0;
        self.tell(format!("paused: {is_paused}"));
        let is_change = block_on(self.rig().queue.set_paused(is_paused)).unwrap();
        assert_eq!(is_change, std::mem::replace(&mut self.model.steering.is_paused, is_paused) != is_paused);
        self.model.run();
    }

    pub fn change_policy(&mut self) {
        let (mut is_fair, mut keeps_latest) = (self.model.steering.is_fair, self.model.steering.keeps_latest);
        // A keyed queue that starts to keep the latest does not know the last message of each key.
        if self.options.values.is_some() && self.options.keys.is_none() && self.random.bool() {
            keeps_latest = !keeps_latest;
        } else if self.options.tenants.is_some() {
            is_fair = !is_fair;
        } else {
            return;
        }
        self.tell(format!("fair: {is_fair}, latest: {keeps_latest}"));
        let mut rules = (*self.rig().queue.rules()).clone();
        (rules.fair_header, rules.latest_header) =
            (is_fair.then(|| "tenant".into()), keeps_latest.then(|| "value".into()));
        block_on(self.rig().queue.set_rules(rules)).unwrap();
        self.model.set_rules(is_fair, keeps_latest);
        self.model.run();
    }

    /// Some conditions, and the messages that meet them.
    fn choose(&mut self, states: &[MessageState], is_single: bool) -> (Conditions, Vec<Kept>) {
        let mut conditions = Conditions { states: states.to_vec(), ..Conditions::default() };
        conditions.states.retain(|_| self.random.u8(..4) != 0);
        let share = if is_single { 0 } else { self.random.u8(1..5) };
        let mut ids: Vec<u64> = self.model.kept.iter().map(|kept| kept.draft.id).collect();
        self.random.shuffle(&mut ids);
        ids.truncate((ids.len() * usize::from(share) / 4).max(1));
        conditions
            .fields
            .push((Field::Header("id".into()), ids.iter().map(|id| (*id as i64).into()).collect()));
        let mut matches = self
            .model
            .in_order(|kept| ids.contains(&kept.draft.id) && conditions.states.contains(&state_of(kept)));
        matches.sort_by_key(|kept| (kept.place.0, kept.joined));
        self.tell(format!("... {:?} among {ids:?}", conditions.states));
        (conditions, matches)
    }

    fn search(&self, conditions: Conditions, purpose: Purpose) -> Result<Report, ErrorKind> {
        let vhost = self.rig().engine.vhosts.get("/").unwrap();
        let search =
            block_on(Search::start((&vhost, &self.rig().queue), conditions, purpose, false)).unwrap();
        block_on(search.finish()).map_err(|error| error.kind())
    }

    pub fn find(&mut self) {
        self.tell("find".into());
        let (conditions, mut expected) =
            self.choose(&[MessageState::Ready, MessageState::Delayed, MessageState::Unacked], false);
        let report = self.search(conditions, Purpose::Find { limit: usize::MAX, count_by: None }).unwrap();
        let is_found =
            |kept: &Kept| report.found.iter().any(|found| id_of(&found.entry.message) == kept.draft.id);
        let is_tracked =
            |kept: &Kept| self.options.outlives_restart(&kept.draft) || self.options.keys.is_some();
        let unseen =
            expected.extract_if(.., |it| it.state == State::Out && !is_tracked(it) && !is_found(it)).count();
        assert!(unseen as u64 <= report.unacked_unseen);
        assert_eq!((report.matched as usize, report.found.len()), (expected.len(), expected.len()));
        for (found, kept) in report.found.iter().zip(expected) {
            assert_eq!(found.state, state_of(&kept), "{kept:?}");
            let redelivered = kept.redelivered.filter(|_| found.state != MessageState::Delayed);
            check(&found.entry, &Kept { redelivered, ..kept });
            let holder = found.holder.as_ref().map(|holder| holder.spec.tag.parse().unwrap());
            assert_eq!(holder, self.holder_of(kept.draft.id));
        }
    }

    pub fn remove(&mut self) {
        let may_redrive = self.random.bool() && !self.is_disk_full;
        self.tell("search".into());
        // The queue runs between two slices, and where those end depends on the pages.
        let options = &self.options;
        let reacts =
            options.keys.is_some() || options.is_limited() || options.ttl.is_some() || options.own_ttls;
        let (conditions, matches) =
            self.choose(&[MessageState::Ready, MessageState::Delayed], options.paged && reacts);
        let may_expire: Vec<u64> =
            matches.iter().filter(|it| it.draft.ttl == Some(0)).map(|it| it.draft.id).collect();
        let slices: Vec<&[Kept]> = matches.chunk_by(|one, next| one.place.0 == next.place.0).collect();
        // A redrive frees its keys at its commit, which does not wait for a page that the queue asks for meanwhile.
        let outcome = |holds_keys| {
            let mut model = self.model.clone();
            model.extract(&slices, holds_keys);
            format!("{:?}", (model.kept, model.steering.turns))
        };
        let is_redrive = may_redrive && (!self.options.paged || outcome(true) == outcome(false));
        self.tell(if is_redrive { "... redrive them" } else { "... remove them" }.into());
        let mut expected = self.model.extract(&slices, is_redrive);
        let purpose =
            if is_redrive { Purpose::Redrive(Some(self.rig().moved.clone())) } else { Purpose::Remove };
        match self.search(conditions, purpose) {
            Err(kind) => assert!(kind == ErrorKind::Io && self.is_disk_full, "{kind:?}"),
            Ok(report) => assert_eq!((report.matched, report.stayed.len()), (expected.len() as u64, 0)),
        }
        if is_redrive {
            let mut moved = self.rig().take_moved();
            [&mut moved, &mut expected].into_iter().for_each(|ids| ids.retain(|id| !may_expire.contains(id)));
            expected.sort_unstable();
            assert_eq!(moved, expected);
        }
    }
}
