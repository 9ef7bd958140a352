//! The Node controller's loop, around its real decisions.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, sync::Arc};

use cidrd::{Allocation, Reason, ReleaseRequest};

use crate::{
    ledger::Refusal,
    nodes::{
        decide::{
            action::{Action, CallError, Holders, Reply},
            pass::{Goal, Pass},
            problem::Problem,
            reconcile::{Decision, decide_and_claim},
            sweep,
        },
        model::{node::Node, settings::Settings, state::State},
    },
    world::{CLUSTER_ID, NODE_POOL, NODE_RANGE, SPACE, Simulation, World, now},
};

thread_local!(static SETTINGS: Settings = Settings::parse(&format!("--cluster-cidr {NODE_RANGE}")));

pub struct Agent {
    pub state: RefCell<State>,
    /// The lists of Nodes that its watch has yet to deliver.
    pub backlog: RefCell<VecDeque<Vec<Node>>>,
}

fn new_state() -> State {
    State::new(SETTINGS.with(Settings::clone), CLUSTER_ID.into())
}

impl Agent {
    pub fn new() -> Self {
        Self { state: new_state().into(), backlog: RefCell::default() }
    }

    /// It must sweep next.
    pub fn restart(&self, world: &World) {
        self.backlog.take();
        self.state.replace(new_state());
        self.state.borrow_mut().nodes.replace_all(world.nodes.values().cloned().collect());
    }

    pub fn is_of_epoch(&self, world: &World) -> bool {
        self.state.borrow().cache.epoch == world.ledger.epoch()
    }

    pub fn fill_cache(&self, world: &World) {
        let pools = vec![world.ledger.get_pool(SPACE, NODE_POOL).unwrap()];
        self.state.borrow_mut().load_cache(world.ledger.epoch(), world.list("node/"), pools);
    }

    pub async fn sweep(&self, simulation: &Simulation) {
        self.fill_cache(&simulation.world.borrow());
        let unrecorded = sweep::unrecorded(&self.state.borrow());
        for name in unrecorded {
            self.pass(simulation, &name, Goal::Adopt).await;
        }
    }

    /// Returns whether a sweep is due.
    pub async fn pass(&self, simulation: &Simulation, name: &str, goal: Goal) -> bool {
        let mut pass = Pass::new(&mut self.state.borrow_mut(), name.into(), goal);
        loop {
            let decision = decide_and_claim(&mut self.state.borrow_mut(), &pass);
            let action = match decision {
                Decision::Call(action) => *action,
                Decision::Finish(outcome) => {
                    match outcome.problem {
                        Some(Problem::Conflict(_)) => simulation.count("Conflict"),
                        Some(Problem::EpochChanged) => simulation.count("EpochChanged"),
                        _ => {}
                    }
                    return outcome.problem == Some(Problem::EpochChanged);
                }
            };
            match action {
                Action::SetPodCidrs { .. } => simulation.count("SetPodCidrs"),
                Action::Release { .. } => simulation.count("Release"),
                Action::AdoptInUse { .. } => simulation.count("AdoptInUse"),
                _ => {}
            }
            let sent = action.clone();
            let result = simulation.call(move |world| answer(world, sent)).await;
            pass.learn(&mut self.state.borrow_mut(), action, result.unwrap_or(Err(CallError::default())));
        }
    }
}

fn answer(world: &mut World, action: Action) -> Result<Reply, CallError> {
    let allocation = |held: Allocation| Reply::Allocation(Some(Rc::new(held)));
    Ok(match action {
        Action::ReadAllocation { owner, .. } => Reply::Allocation(world.held(&owner).map(Rc::new)),
        Action::ReadNode { name, .. } => Reply::Node(world.nodes.get(&*name).cloned()),
        Action::ReadPool(name) => Reply::Pool(world.ledger.get_pool(SPACE, &name).ok()),
        Action::ReadHolders(block) => {
            let mut allocations = world.list("");
            allocations.retain(|held| held.cidrs().any(|own| own.overlaps(block)));
            Reply::Holders(Holders { allocations, has_withheld: false })
        }
        Action::Allocate(request) => {
            allocation(Arc::unwrap_or_clone(world.ledger.allocate(&now(), &request, &|_| true).map_err(refused)?))
        }
        Action::AdoptUnused(request) | Action::AdoptInUse { request, .. } => {
            allocation(world.ledger.adopt(&now(), &request).map_err(refused)?.allocation)
        }
        Action::Release { held, .. } if world.ledger.release(&now(), &ReleaseRequest::of(&held)).is_released() => {
            Reply::Done
        }
        Action::Release { .. } => Reply::Unchanged,
        Action::SetPodCidrs { node, grant } => {
            let (blocks, live) = (Vec::from_iter(grant.cidrs()), world.nodes.get_mut(&*node.name));
            let takes_it = |live: &&mut Node| live.uid == node.uid && (live.blocks.is_empty() || live.blocks == blocks);
            live.filter(takes_it).ok_or_else(CallError::default)?.blocks.clone_from(&blocks);
            Reply::Done
        }
        other => panic!("with no cloud and no host's prefix, there is no cause for {other:?}"),
    })
}

fn refused(refusal: Refusal) -> CallError {
    let reason = match refusal {
        Refusal::UidConflict { .. } => Reason::UidConflict,
        Refusal::OwnerConflict { .. } => Reason::OwnerConflict,
        Refusal::RevisionMismatch { .. } => Reason::RevisionMismatch,
        Refusal::BlockTaken { .. } => Reason::BlockTaken,
        Refusal::PoolExhausted { .. } => Reason::PoolExhausted,
        other => panic!("the agent made a request that cannot work: {other}"),
    };
    CallError { reason: Some(reason), ..CallError::default() }
}
