//! Transactions on the wire.

use super::{
    Decode, Encode, FieldError,
    pool_requests::saved,
    proto::{self, operation::Request, operation_result::Response},
    required,
};
use crate::{Operation, Outcome};

impl Encode for Operation {
    type Message = proto::Operation;

    fn encode(&self) -> proto::Operation {
        let request = match self {
            Self::CreatePool(request) => Request::CreatePool(request.encode()),
            Self::UpdatePool(request) => Request::UpdatePool(request.encode()),
            Self::DeletePool(request) => Request::DeletePool(request.encode()),
            Self::Allocate(request) => Request::Allocate(request.encode()),
            Self::Adopt(request) => Request::Adopt(request.encode()),
            Self::Release(request) => Request::Release(request.encode()),
            Self::UpdateAllocation(request) => Request::UpdateAllocation(request.encode()),
            Self::Transfer(request) => Request::Transfer(request.encode()),
            Self::ApplyPools(request) => Request::ApplyPools(request.encode()),
        };
        proto::Operation { request: Some(request) }
    }
}

impl TryFrom<proto::OperationResult> for Outcome {
    type Error = FieldError;

    fn try_from(result: proto::OperationResult) -> Result<Self, FieldError> {
        let held =
            |allocation: Option<proto::Allocation>, epoch: String| required("allocation", allocation)?.decode(&epoch);
        Ok(match required("results", result.response)? {
            Response::CreatePool(reply) => Self::CreatePool(saved(reply.pool, reply.warnings, reply.epoch)?),
            Response::UpdatePool(reply) => Self::UpdatePool(saved(reply.pool, reply.warnings, reply.epoch)?),
            Response::DeletePool(_) => Self::DeletePool(()),
            Response::Allocate(reply) => Self::Allocate(held(reply.allocation, reply.epoch)?),
            Response::Adopt(reply) => Self::Adopt(reply.try_into()?),
            Response::Release(reply) => Self::Release(reply.try_into()?),
            Response::UpdateAllocation(reply) => Self::UpdateAllocation(held(reply.allocation, reply.epoch)?),
            Response::ApplyPools(reply) => Self::ApplyPools(reply.try_into()?),
            Response::Transfer(reply) => Self::Transfer(held(reply.allocation, reply.epoch)?),
        })
    }
}
