//! The parts of a transaction.

use crate::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, AppliedPools, ApplyPoolsRequest, CreatePoolRequest,
    DeletePoolRequest, ReleaseOutcome, ReleaseRequest, SavedPool, TransferRequest, UpdateAllocationRequest,
    UpdatePoolRequest,
};

macro_rules! operations {
    ($($name:ident($request:ty) -> $outcome:ty,)+) => {
        /// One change in a transaction. Each request converts into it.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Operation {
            $(#[doc = concat!("As the RPC `", stringify!($name), "`.")] $name($request),)+
        }

        /// What an [`Operation`] gave: the same as the client's method of that name returns.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Outcome {
            $(#[doc = concat!("Of [`Operation::", stringify!($name), "`].")] $name($outcome),)+
        }

        $(impl From<$request> for Operation {
            fn from(request: $request) -> Self {
                Self::$name(request)
            }
        })+
    };
}

operations! {
    CreatePool(CreatePoolRequest) -> SavedPool,
    UpdatePool(UpdatePoolRequest) -> SavedPool,
    DeletePool(DeletePoolRequest) -> (),
    Allocate(AllocateRequest) -> Allocation,
    Adopt(AdoptRequest) -> Adopted,
    Release(ReleaseRequest) -> ReleaseOutcome,
    UpdateAllocation(UpdateAllocationRequest) -> Allocation,
    Transfer(TransferRequest) -> Allocation,
    ApplyPools(ApplyPoolsRequest) -> AppliedPools,
}

impl Operation {
    /// How many a server takes in one transaction.
    pub const MOST_IN_A_TRANSACTION: usize = 10_000;
}
