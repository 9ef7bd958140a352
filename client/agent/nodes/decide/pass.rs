//! One round of work on one Node, and what its calls have shown so far.

use std::{collections::BTreeMap, rc::Rc};

use cidrd::{Allocation, Cidr, Pool, Reason, wire::listed};

use super::{
    action::{Action, CallError, Holders, Reply},
    problem::Problem,
};
use crate::{
    host::annotation,
    nodes::model::{
        instance::{Answer, InstanceId},
        node::Node,
        state::State,
    },
};

/// A pass that needs more calls than this is chasing changes. It ends, and is retried after a pause.
const MAX_CALLS: usize = 32;

/// Why a rule stops short of its end. Rules pass it up with `?`, and are run again from the top after each call.
#[derive(Debug)]
pub enum Stop {
    Call(Box<Action>),
    AskCloud(InstanceId),
    Problem(Problem),
}

impl From<Action> for Stop {
    fn from(action: Action) -> Self {
        Self::Call(action.into())
    }
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Goal {
    #[default]
    Reconcile,
    /// Only record the blocks that the Node has, as a sweep does.
    Adopt,
}

/// Where the pass's copy of an allocation came from.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Origin {
    /// The cache, or nowhere. It may be out of date.
    #[default]
    Cache,
    Read,
    Allocate,
    Adopt,
}

/// What is known under one Node's name.
#[derive(Debug, Default)]
struct Known {
    held: Option<Rc<Allocation>>,
    origin: Origin,
    /// Why the agent may not touch the allocation.
    off_limits: Option<String>,
    /// The UID that a live read found, if there was such a read *after* `held` was learned.
    live_uid: Option<Option<String>>,
}

#[derive(Debug, Default)]
pub struct Pass {
    pub name: String,
    pub goal: Goal,
    /// The UID that the Node had when the pass began, if it existed.
    pub uid: Option<String>,
    pub cloud_answer: Option<Answer>,
    /// For this Node, and for any other that is found to have a block of its grant.
    known: BTreeMap<String, Known>,
    pools: BTreeMap<String, Option<Pool>>,
    pub holders: BTreeMap<Cidr, Holders>,
    /// The server refused a request because the owner already holds something else.
    pub holds_something_else: bool,
    pub released: Option<Rc<Allocation>>,
    pub has_tried_to_delete_pool: bool,
    /// How writing the blocks to the Node went.
    pub patch: Option<Result<(), Problem>>,
    pub has_set_network: bool,
    pub has_set_addresses: bool,
    /// What ended the work on the blocks, and on the status. Neither ends the other.
    pub blocks_problem: Option<Problem>,
    pub status_problem: Option<Problem>,
    calls: usize,
}

impl Pass {
    pub fn new(state: &mut State, name: String, goal: Goal) -> Self {
        // The cache is copied now, so that any live read of the Node comes after it.
        let cached = Known { held: state.cache.allocations.get(&name).cloned(), ..Known::default() };
        Self {
            uid: state.nodes.get(&name).map(|node| node.uid.clone()),
            cloud_answer: (goal == Goal::Reconcile).then(|| state.cloud_answers.remove(&name)).flatten(),
            known: [(name.clone(), cached)].into(),
            name,
            goal,
            ..Self::default()
        }
    }

    /// A Node's allocation as far as the pass knows it.
    pub fn held(&self, name: &str) -> Option<&Rc<Allocation>> {
        self.known.get(name)?.held.as_ref()
    }

    pub fn origin(&self) -> Origin {
        self.known.get(&self.name).map(|known| known.origin).unwrap_or_default()
    }

    /// A Node's allocation as the server gave it in this pass. It is refused if it is not this agent's to change.
    pub fn read_allocation(&self, state: &State, name: &str) -> Result<Option<&Rc<Allocation>>, Stop> {
        match self.known.get(name).filter(|known| known.origin != Origin::Cache) {
            None => Err(Action::ReadAllocation { node: name.to_owned(), owner: state.owner(name) }.into()),
            Some(Known { off_limits: Some(why), .. }) => Err(Problem::Refused(why.clone()).into()),
            Some(known) => Ok(known.held.as_ref()),
        }
    }

    /// The UID of the Node of this name, from a live read that came after its allocation was learned.
    pub fn read_live_uid(&self, state: &State, name: &str) -> Result<Option<&str>, Stop> {
        let read = || Action::ReadNode { name: name.to_owned(), known: state.nodes.get(name).cloned() };
        Ok(self.known.get(name).and_then(|known| known.live_uid.as_ref()).ok_or_else(read)?.as_deref())
    }

    /// Goes on only if a live read finds this very Node. Then every other Node that had its name is gone for good.
    pub fn confirm_exists(&self, state: &State, node: &Node) -> Result<(), Stop> {
        if self.read_live_uid(state, &node.name)? == Some(&node.uid) { Ok(()) } else { Err(Problem::Outdated.into()) }
    }

    pub fn read_pool(&self, name: &str) -> Result<Option<&Pool>, Stop> {
        Ok(self.pools.get(name).ok_or_else(|| Action::ReadPool(name.to_owned()))?.as_ref())
    }

    pub fn read_holders(&self, block: Cidr) -> Result<&Holders, Stop> {
        Ok(self.holders.get(&block).ok_or(Action::ReadHolders(block))?)
    }

    /// Takes in the result of a call.
    pub fn learn(&mut self, state: &mut State, action: Action, result: Result<Reply, CallError>) {
        match result {
            Ok(reply) if is_of_another_epoch(state, &reply) => self.blocks_problem = Some(Problem::EpochChanged),
            Ok(reply) => self.learn_reply(state, action, reply),
            Err(error) => self.learn_error(state, action, error),
        }
        self.calls += 1;
        if self.calls >= MAX_CALLS {
            self.blocks_problem.get_or_insert(Problem::Outdated);
        }
    }

    fn learn_reply(&mut self, state: &mut State, action: Action, reply: Reply) {
        match (action, reply) {
            (Action::ReadAllocation { node, .. }, Reply::Allocation(held)) => {
                match held.as_ref().and_then(|held| state.other_cluster(held)).map(|id| state.name_clash(id)) {
                    Some(why) => self.set_off_limits(state, node, why),
                    None => self.set_held(node, held, Origin::Read),
                }
            }
            (Action::Allocate(_), Reply::Allocation(held)) => self.set_held(self.name.clone(), held, Origin::Allocate),
            (Action::AdoptUnused(_), Reply::Allocation(held)) => self.set_held(self.name.clone(), held, Origin::Adopt),
            (Action::AdoptInUse { node, .. }, Reply::Allocation(held)) => {
                let known = self.known.entry(node.name.clone()).or_default();
                (known.held, known.origin) = (held, Origin::Adopt);
            }
            (Action::Release { held, .. }, _) => {
                self.set_held(self.name.clone(), None, Origin::Cache);
                (self.released, self.holds_something_else) = (Some(held), false);
            }
            (Action::ReadNode { name, known }, Reply::Node(live)) => {
                match (known, &live) {
                    (Some(known), Some(live)) if live.uid == known.uid => state.nodes.set_blocks(&known, &live.blocks),
                    (Some(known), _) => state.nodes.remove(&known),
                    (None, _) => {}
                }
                self.known.entry(name).or_default().live_uid = Some(live.map(|live| live.uid));
            }
            (Action::ReadPool(name), Reply::Pool(pool)) => _ = self.pools.insert(name, pool),
            (Action::CreatePool(spec), Reply::Pool(pool)) => _ = self.pools.insert(spec.name, pool),
            (Action::DeletePool(pool), _) => self.forget_pool(&pool),
            (Action::ReadHolders(block), Reply::Holders(holders)) => _ = self.holders.insert(block, holders),
            (Action::SetPodCidrs { node, grant }, _) => {
                state.nodes.set_blocks(&node, &Vec::from_iter(grant.cidrs()));
                self.patch = Some(Ok(()));
            }
            (Action::SetNetworkAvailable(_), _) => self.has_set_network = true,
            (Action::SetAddresses { .. }, _) => self.has_set_addresses = true,
            (action, reply) => {
                self.blocks_problem = Some(Problem::CallFailed(format!("{reply:?} is no reply to {action:?}")));
            }
        }
    }

    fn learn_error(&mut self, state: &mut State, action: Action, error: CallError) {
        let problem = match (action, error.reason) {
            (Action::ReadAllocation { node, .. }, Some(Reason::PermissionDenied)) => {
                return self.set_off_limits(state, node, error.message);
            }
            (Action::Allocate(_) | Action::AdoptUnused(_), Some(Reason::UidConflict | Reason::OwnerConflict)) => {
                self.holds_something_else = true;
                return self.set_held(self.name.clone(), None, Origin::Cache);
            }
            // The pool is still in use, or gone already.
            (Action::DeletePool(pool), _) if !error.is_unavailable => return self.forget_pool(&pool),
            (Action::SetPodCidrs { grant, .. }, _) => {
                let pools = listed(grant.blocks.iter().filter_map(|block| block.pool.as_ref()));
                let blocks = listed(grant.cidrs());
                let message = format!("cannot write {blocks} from pool {pools} to the Node: {}", error.message);
                self.patch = Some(Err(Problem::CallFailed(message)));
                self.known.entry(self.name.clone()).or_default().live_uid = None;
                return;
            }
            (Action::SetNetworkAvailable(_) | Action::SetAddresses { .. }, _) => {
                self.status_problem = Some(error.into());
                return;
            }
            // If this read was to find out what became of a failed patch, that failure is the one to report.
            (Action::ReadNode { .. }, _) => self.patch.clone().and_then(Result::err).unwrap_or(error.into()),
            // A reservation is taken over only once the owner is known to hold something, so this is a cloud's block.
            (Action::AdoptUnused(_), Some(Reason::BlockTaken)) if !self.holds_something_else => {
                Problem::cloud_overlap(error.detail("holder"))
            }
            (Action::AdoptInUse { .. }, Some(Reason::UidConflict)) => Problem::Outdated,
            (Action::CreatePool(_), Some(Reason::PoolExists)) => Problem::Outdated,
            (Action::CreatePool(spec), Some(Reason::PoolOverlap)) => Problem::Refused(format!(
                "annotation {}: {} overlaps pool {:?}, which is not its own",
                annotation::KEY,
                listed(spec.ranges),
                error.detail("pool")
            )),
            _ => error.into(),
        };
        self.blocks_problem = Some(problem);
    }

    fn set_held(&mut self, name: String, held: Option<Rc<Allocation>>, origin: Origin) {
        self.known.insert(name, Known { held, origin, ..Known::default() });
    }

    fn set_off_limits(&mut self, state: &mut State, name: String, why: String) {
        state.unadoptable.insert(name.clone());
        self.known.insert(name, Known { origin: Origin::Read, off_limits: Some(why), ..Known::default() });
    }

    fn forget_pool(&mut self, pool: &Pool) {
        self.pools.remove(&pool.spec.name);
        self.has_tried_to_delete_pool = true;
    }
}

/// Another store than the one that was swept may not know the Nodes' blocks, so nothing that it says is used.
fn is_of_another_epoch(state: &State, reply: &Reply) -> bool {
    let revision = match reply {
        Reply::Allocation(Some(held)) => &held.revision,
        Reply::Pool(Some(pool)) => &pool.revision,
        _ => return false,
    };
    revision.epoch() != state.cache.epoch
}
