//! Runs one random command on the ledger and on the model, and checks that they answer alike.

use std::{
    collections::{BTreeMap, HashSet},
    mem::Discriminant,
    time::SystemTime,
};

use cidrd::{AdoptRequest, ReleaseRequest, Revision, TransferRequest, UpdateAllocationRequest};
use fastrand::Rng;

use super::{
    dice::Dice,
    model::{Details, Model, expiry},
};
use crate::ledger::{Call, Ledger, Refusal};

pub struct Trial {
    pub dice: Dice,
    pub model: Model,
    pub call: Call,
    pub refusals: HashSet<Discriminant<Refusal>>,
    /// How often each case came up that the dice could miss.
    pub cases: BTreeMap<&'static str, usize>,
}

/// How many events a command should have made.
pub type Events = Result<u64, Refusal>;

impl Trial {
    pub fn new() -> Self {
        let (model, refusals, cases) = Default::default();
        let call = Call { now: SystemTime::UNIX_EPOCH, caller: String::new() };
        Self { dice: Dice { random: Rng::with_seed(0), at_top: false }, model, call, refusals, cases }
    }

    pub fn saw(&mut self, case: &'static str, has_come_up: bool) {
        *self.cases.entry(case).or_default() += usize::from(has_come_up);
    }

    pub fn run_command(&mut self, ledger: &mut Ledger) -> Result<(), Refusal> {
        let outcome = match self.dice.random.u8(..35) {
            0..3 => self.create_pool(ledger),
            3..7 => self.update_pool(ledger),
            7 => self.delete_pool(ledger),
            8..17 => self.allocate(ledger),
            17..19 => self.adopt(ledger),
            19..21 => self.update(ledger),
            21..24 => self.transfer(ledger),
            24 => self.move_pool(ledger),
            25 => self.apply_pools(ledger),
            26..30 => self.hand_over(ledger),
            30 => self.create_pool(ledger),
            _ => Ok(self.release(ledger)),
        };
        self.model.revision += outcome.as_ref().unwrap_or(&0);
        assert_eq!(ledger.log().revision().number(), self.model.revision);
        outcome.map(drop)
    }

    fn allocate(&mut self, ledger: &mut Ledger) -> Events {
        let (mut request, now) = (self.dice.request(), self.call.now);
        request.revision = self.current_revision(ledger, &request.owner);
        let outcome = ledger.allocate(&self.call, &request, &|_| true).map(|held| Vec::from_iter(held.cidrs()));
        let before = self.model.details.get(&request.owner).cloned();
        match &before {
            None => {
                assert_eq!(outcome.clone().ok(), self.model.allocate(&request, now), "{request:?} gave {outcome:?}")
            }
            Some(before) if before.has_another_uid(&request.uid) && request.revision.is_none() => {
                assert!(matches!(outcome, Err(Refusal::UidConflict { .. })));
            }
            Some(_) => assert!(
                outcome.as_ref() == Ok(&self.model.held[&request.owner])
                    || matches!(outcome, Err(Refusal::OwnerConflict { .. }))
            ),
        }
        outcome?;
        let is_repeat = before.as_ref().is_some_and(|before| request.uid.is_none() || request.uid == before.uid);
        self.saw("a repeat that does not renew", is_repeat && request.ttl.is_some());
        if !is_repeat {
            let before = before.unwrap_or_default();
            let after = before.claimed(&request.uid, &request.description, request.ttl, now);
            self.saw("an expiry cleared by Allocate", before.expiry.is_some() && after.expiry.is_none());
            self.model.details.insert(request.owner, after);
        }
        Ok((!is_repeat).into())
    }

    fn adopt(&mut self, ledger: &mut Ledger) -> Events {
        let owner = if self.dice.random.bool() { self.likely_holder() } else { self.dice.owner() };
        let (families, dice, now) = (self.dice.families(), &mut self.dice, self.call.now);
        let (held, before) = (self.model.held.get(&owner).cloned(), self.model.details.get(&owner).cloned());
        let blocks = held.clone().filter(|_| dice.random.bool());
        let blocks = blocks.unwrap_or_else(|| families.into_iter().map(|family| dice.block(family, 0..4)).collect());
        let mut request = AdoptRequest::new(&owner, blocks);
        (request.uid, request.ttl, request.description) = (dice.uid(), dice.ttl(), dice.description());
        request.revision = self.current_revision(ledger, &owner);

        let (before, outcome) = (before.unwrap_or_default(), ledger.adopt(&self.call, &request));
        assert_eq!(outcome.is_err(), before.has_another_uid(&request.uid) && request.revision.is_none());
        outcome?;
        let mut after = before.claimed(&request.uid, &request.description, request.ttl, now);
        let timeless = |it: &Details| (it.expiry.map(|expiry| expiry.ttl), Details { expiry: None, ..it.clone() });
        if held.as_ref() == Some(&request.blocks) && timeless(&before) == timeless(&after) {
            return Ok(0);
        }
        self.saw("an expiry cleared by Adopt", before.expiry.is_some() && after.expiry.is_none());
        let was_paused = held.is_some() && self.model.is_paused(&owner);
        self.model.set_blocks(&owner, Some(request.blocks), now);
        if was_paused && !self.model.is_paused(&owner) {
            after.expiry = expiry(after.expiry.map(|expiry| expiry.ttl), now);
        }
        self.model.details.insert(owner, after);
        Ok(1)
    }

    fn update(&mut self, ledger: &mut Ledger) -> Events {
        let mut request = UpdateAllocationRequest::new(self.likely_holder());
        let dice = &mut self.dice;
        request.labels = dice.sometimes(2, |dice| [("team".to_owned(), dice.description())].into_iter().collect());
        (request.description, request.ttl) = (dice.sometimes(2, Dice::description), dice.sometimes(2, Dice::ttl));
        let is_met;
        (request.uid, request.revision, is_met) = self.precondition(ledger, &request.owner);
        let outcome = ledger.update_allocation(&self.call, request.clone());
        assert_eq!(outcome.is_ok(), is_met, "{request:?} gave {outcome:?}");
        outcome?;

        let details = self.model.details.get_mut(&request.owner).unwrap();
        let before = details.clone();
        details.labels = request.labels.unwrap_or(before.labels.clone());
        details.description = request.description.unwrap_or(before.description.clone());
        details.expiry = request.ttl.map_or(before.expiry, |ttl| expiry(ttl, self.call.now));
        let is_changed = *details != before;
        self.saw("a renewal", before.expiry.is_some() && request.ttl.flatten().is_some());
        Ok(is_changed.into())
    }

    fn transfer(&mut self, ledger: &mut Ledger) -> Events {
        let mut request = TransferRequest::new(self.likely_holder(), self.dice.owner());
        (request.new_uid, request.ttl) = (self.dice.uid(), self.dice.ttl());
        let is_met;
        (request.uid, request.revision, is_met) = self.precondition(ledger, &request.owner);
        let outcome = ledger.transfer(&self.call, request.clone());
        let is_allowed = is_met && !self.model.held.contains_key(&request.new_owner);
        assert_eq!(outcome.is_ok(), is_allowed, "{request:?} gave {outcome:?}");
        outcome?;
        let had_expiry = self.model.details[&request.owner].expiry.is_some();
        self.saw("an expiry cleared by Transfer", had_expiry && request.ttl.is_none());
        self.model.transfer(&request.owner, &request.new_owner, request.new_uid, expiry(request.ttl, self.call.now));
        Ok(2)
    }

    fn release(&mut self, ledger: &mut Ledger) -> u64 {
        let owner = self.dice.owner();
        let is_held = self.model.held.contains_key(&owner);
        assert_eq!(ledger.release(&self.call, &ReleaseRequest::new(&owner)).is_released(), is_held);
        self.model.set_blocks(&owner, None, self.call.now);
        is_held.into()
    }

    fn likely_holder(&mut self) -> String {
        let owners = Vec::from_iter(self.model.held.keys().cloned().chain([self.dice.owner()]));
        self.dice.pick(&owners)
    }

    /// Half of the time, if the owner holds something.
    fn current_revision(&mut self, ledger: &Ledger, owner: &str) -> Option<Revision> {
        ledger.held_by("default", owner).map(|held| held.revision.clone()).filter(|_| self.dice.random.bool())
    }

    /// A uid and a revision to ask for, and whether the owner holds something that has them.
    fn precondition(&mut self, ledger: &Ledger, owner: &str) -> (Option<String>, Option<Revision>, bool) {
        let (uid, current) = (self.dice.uid(), self.current_revision(ledger, owner));
        let wrong = self.dice.sometimes(8, |_| Revision::new("", u64::MAX));
        let has_uid = self.model.details.get(owner).is_some_and(|held| uid.is_none() || uid == held.uid);
        let is_met = has_uid && wrong.is_none();
        (uid, wrong.or(current), is_met)
    }
}
