//! The calls that a decision can ask for, and what comes back from them.

use std::{collections::BTreeMap, rc::Rc};

use cidrd::{AdoptRequest, AllocateRequest, Allocation, Cidr, Pool, PoolSpec, Reason};

use crate::nodes::model::node::{Node, NodeAddress};

/// One call to the server or to the API server.
#[derive(Debug, Clone)]
pub enum Action {
    ReadAllocation {
        node: String,
        owner: String,
    },
    /// Reads a Node from no cache. `known` is what the agent knew under that name when it asked.
    ReadNode {
        name: String,
        known: Option<Rc<Node>>,
    },
    ReadPool(String),
    /// Asks who holds a block that overlaps this one.
    ReadHolders(Cidr),
    Allocate(AllocateRequest),
    /// Records a cloud's or a reservation's blocks for a Node that has none yet.
    AdoptUnused(AdoptRequest),
    /// Records the blocks that a Node has. `unused_grant` is what it was granted, if it got other blocks instead.
    AdoptInUse {
        node: Rc<Node>,
        request: AdoptRequest,
        unused_grant: Option<Rc<Allocation>>,
    },
    /// `taken` is set if the reason is that another Node has one of the blocks.
    Release {
        held: Rc<Allocation>,
        taken: Option<(Cidr, Rc<Node>)>,
    },
    CreatePool(PoolSpec),
    DeletePool(Pool),
    SetPodCidrs {
        node: Rc<Node>,
        grant: Rc<Allocation>,
    },
    SetNetworkAvailable(Rc<Node>),
    SetAddresses {
        node: Rc<Node>,
        addresses: Vec<NodeAddress>,
    },
}

#[derive(Debug)]
pub enum Reply {
    Allocation(Option<Rc<Allocation>>),
    Node(Option<Node>),
    Pool(Option<Pool>),
    Holders(Holders),
    /// The call worked.
    Done,
    /// A release found nothing to free.
    Unchanged,
}

#[derive(Debug, Default)]
pub struct Holders {
    pub allocations: Vec<Allocation>,
    /// There are more, out of the agent's scope.
    pub has_withheld: bool,
}

/// A failed call, as plain data that a test can make.
#[derive(Debug, Clone, Default)]
pub struct CallError {
    /// `None` if the call went to the API server.
    pub reason: Option<Reason>,
    /// The cidrd server gave no verdict.
    pub is_unavailable: bool,
    pub message: String,
    pub details: BTreeMap<&'static str, String>,
}

impl CallError {
    /// Empty if the server did not give it.
    pub fn detail(&self, key: &str) -> &str {
        self.details.get(key).map_or("", String::as_str)
    }
}

impl From<cidrd::Error> for CallError {
    fn from(error: cidrd::Error) -> Self {
        let keys = ["holder", "pool", "family", "prefix_length"];
        let details = keys.into_iter().filter_map(|key| Some((key, error.metadata(key)?.to_owned()))).collect();
        Self {
            reason: Some(error.reason()),
            is_unavailable: error.is_unavailable(),
            message: error.to_string(),
            details,
        }
    }
}
