//! Every change is made in a transaction. A single call is a transaction of one.

use cidrd::{
    Cause, Operation,
    proto::{self, operation::Request, operation_result::Response},
};

use super::{change::Change, context::Context, error::Error, load::LargeReply};
use crate::{
    access::Role,
    ledger::{Call, Ledger, Mode, Refusal, event_weight, limits},
};

/// The memory that one transaction's events and results may take. A short request can name very large records.
const TRANSACTION_BYTES: usize = 64 << 20;
/// The same, where it applies a whole plan.
const PLAN_BYTES: usize = 256 << 20;
/// About how many of the largest allocations, each as an event and as a result, fit in a MiB.
const ALLOCATIONS_PER_MIB: usize = 8;

macro_rules! single_calls {
    ($($function:ident: $variant:ident($request:ident) -> $response:ident,)+) => {$(
        pub async fn $function(context: Context, request: proto::$request) -> Result<proto::$response, Error> {
            let change = Change::parse(Request::$variant(request))?;
            match run(context, change.validate_only, vec![change], |error, _| error).await?.0.pop() {
                Some(Response::$variant(reply)) => Ok(reply),
                _ => unreachable!("a change gives a reply of its own kind"),
            }
        }
    )+};
}

single_calls! {
    create_pool: CreatePool(CreatePoolRequest) -> CreatePoolResponse,
    update_pool: UpdatePool(UpdatePoolRequest) -> UpdatePoolResponse,
    delete_pool: DeletePool(DeletePoolRequest) -> DeletePoolResponse,
    apply_pools: ApplyPools(ApplyPoolsRequest) -> ApplyPoolsResponse,
    allocate: Allocate(AllocateRequest) -> AllocateResponse,
    adopt: Adopt(AdoptRequest) -> AdoptResponse,
    release: Release(ReleaseRequest) -> ReleaseResponse,
    update_allocation: UpdateAllocation(UpdateAllocationRequest) -> UpdateAllocationResponse,
    transfer: Transfer(TransferRequest) -> TransferResponse,
}

/// `role_of` gives the role that an RPC needs.
pub async fn many(
    context: Context,
    request: proto::TransactRequest,
    role_of: fn(&str) -> Role,
) -> Result<proto::TransactResponse, Error> {
    limits::at_most("operations", request.operations.len(), Operation::MOST_IN_A_TRANSACTION, "entries")?;
    let parse = |operation: proto::Operation| -> Result<Change, Error> {
        let unknown = || Refusal::invalid("operations", "is empty, or of a kind that this server does not know");
        let change = Change::parse(operation.request.ok_or_else(unknown)?)?;
        context.scope.check_role(role_of(change.name))?;
        if change.validate_only && !request.validate_only {
            return Err(Refusal::invalid("validate_only", "is for the whole transaction; set it there").into());
        }
        Ok(change)
    };
    let changes = request
        .operations
        .into_iter()
        .enumerate()
        .map(|(index, it)| parse(it).map_err(|error| error.in_operation(index)));
    let changes = changes.collect::<Result<_, _>>()?;
    let (responses, epoch) = run(context, request.validate_only, changes, Error::in_operation).await?;
    let results = responses.into_iter().map(|response| proto::OperationResult { response: Some(response) }).collect();
    Ok(proto::TransactResponse { results, epoch })
}

/// Returns each change's reply, and the epoch. `locate` adds a refused change's index to its error.
async fn run(
    mut context: Context,
    validate_only: bool,
    changes: Vec<Change>,
    locate: fn(Error, usize) -> Error,
) -> Result<(Vec<Response>, String), Error> {
    let pools = changes.iter().filter(|change| change.is_about_a_pool()).count();
    let mib = pools + (changes.len() - pools - usize::from(pools < changes.len())).div_ceil(ALLOCATIONS_PER_MIB);
    let has_plan = changes.iter().any(Change::is_a_plan);
    let (mib, most_bytes) = if has_plan { (usize::MAX, PLAN_BYTES) } else { (mib, TRANSACTION_BYTES) };
    if mib > 0 {
        // Half of the room for replies at most, so that lists go on beside it.
        context.reserve(LargeReply(mib.min(32) as u32)).await?;
    }
    let mode = match changes.len() {
        _ if validate_only => Mode::DryRun,
        1 if pools == 0 => Mode::Single,
        _ => Mode::Atomic,
    };
    let ((outcomes, last_real), epoch) = context
        .run(move |ledger, scope, now| {
            let (call, log_bytes) = (Call { now, caller: scope.name.clone() }, ledger.log().bytes());
            let apply_all = |ledger: &mut Ledger| {
                let (mut outcomes, mut result_bytes) = (Vec::with_capacity(changes.len()), 0);
                let (mut moves, mut move_bytes) = (0, 0);
                for (index, change) in changes.into_iter().enumerate() {
                    let start = change.is_about_a_pool().then(|| ledger.log().revision().clone());
                    let outcome = change.apply(ledger, &call, scope).map_err(|error| locate(error, index))?;
                    // Blocks that change pools have a limit of their own.
                    for event in start.iter().flat_map(|start| ledger.log().after(start)).flatten() {
                        if event.cause == Some(Cause::Moved) {
                            (moves, move_bytes) = (moves + 1, move_bytes + event_weight(event));
                        }
                    }
                    limits::at_most("operations", moves, limits::MOVED, "allocations that change pools")?;
                    result_bytes += outcome.weight();
                    let bytes = result_bytes + ledger.log().bytes() - log_bytes - move_bytes;
                    limits::at_most("operations", bytes, most_bytes, "bytes of changes and results")?;
                    outcomes.push(outcome);
                }
                Ok::<_, Error>(outcomes)
            };
            Ok((ledger.transaction(mode, apply_all)?, ledger.log().revision().number()))
        })
        .await?;
    Ok((outcomes.into_iter().map(|outcome| outcome.reply(&context.scope, &epoch, last_real)).collect(), epoch))
}
