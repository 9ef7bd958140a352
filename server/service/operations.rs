//! The table of operations. An operation exists only as a row here, and a row must say who may call it.

use std::sync::LazyLock;

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use prost::{Message, Name};

use super::{
    backup,
    context::Context,
    error::Error,
    forecast, free, get, history, hosts, lists, lookup,
    message::{Messages, Reply, decode},
    search, transact, tree, versions, watch,
};
use crate::access::Role::{self, Admin, Allocator, Reader};

/// The role is the least that may call it. Each function then holds the caller to its spaces, pools and owners.
pub static OPERATIONS: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    let row = |name, role, handler| Operation { name, role, handler };
    vec![
        row("CreatePool", Admin, unary(transact::create_pool)),
        row("GetPool", Reader, unary(get::pool)),
        row("ListPools", Reader, unary(lists::pools)),
        row("UpdatePool", Admin, unary(transact::update_pool)),
        row("DeletePool", Admin, unary(transact::delete_pool)),
        row("ApplyPools", Admin, unary(transact::apply_pools)),
        row("Allocate", Allocator, unary(transact::allocate)),
        row("Adopt", Allocator, unary(transact::adopt)),
        row("Release", Allocator, unary(transact::release)),
        row("UpdateAllocation", Allocator, unary(transact::update_allocation)),
        row("Transfer", Allocator, unary(transact::transfer)),
        // Each of its operations also needs the role of its own row.
        row("Transact", Allocator, unary(|context, request| transact::many(context, request, role_of))),
        row("GetAllocation", Reader, unary(get::allocation)),
        row("ListAllocations", Reader, unary(lists::allocations)),
        row("Lookup", Reader, unary(lookup::holders)),
        row("ListFreeBlocks", Reader, unary(free::list)),
        row("ListForecasts", Reader, unary(forecast::list)),
        row("Watch", Reader, Handler::Subscription(streaming(watch::start))),
        row("ListHistory", Reader, unary(history::list)),
        row("Export", Reader, Handler::Download(streaming(backup::export))),
        row("Import", Admin, upload(backup::import)),
        row("ListAwaitedNodes", Reader, unary(hosts::list_awaited)),
        row("ReportHost", Allocator, unary(hosts::report_host)),
        row("ReportNodes", Allocator, unary(hosts::report_nodes)),
        row("ListSpaces", Reader, unary(tree::spaces)),
        row("GetTree", Reader, unary(tree::get)),
        row("GetMap", Reader, unary(tree::map)),
        row("Search", Reader, unary(search::find)),
        row("ListVersions", Reader, unary(versions::list)),
    ]
});

fn role_of(name: &str) -> Role {
    OPERATIONS.iter().find(|operation| operation.name == name).map_or(Admin, |operation| operation.role)
}

pub struct Operation {
    pub name: &'static str,
    pub role: Role,
    pub handler: Handler,
}

pub enum Handler {
    /// One request and one reply.
    Unary(Run),
    /// One request, and replies for as long as the caller's credential holds.
    Subscription(Run),
    /// One request, and replies up to an end.
    Download(Run),
    /// Requests up to an end, and one reply.
    Upload(Run),
}

type Run = Box<dyn Fn(Context, Messages) -> BoxFuture<'static, Result<Reply, Error>> + Send + Sync>;

impl Operation {
    pub async fn run(&self, context: Context, requests: Messages) -> Result<Reply, Error> {
        let (Handler::Unary(run) | Handler::Subscription(run) | Handler::Download(run) | Handler::Upload(run)) =
            &self.handler;
        run(context, requests).await
    }
}

async fn first<Request: Name + Default>(mut requests: Messages) -> Result<Request, Error> {
    decode(requests.try_next().await?.ok_or_else(Error::incomplete)?)
}

fn unary<Request, Response, F>(function: fn(Context, Request) -> F) -> Handler
where
    Request: Name + Default + 'static,
    Response: Message,
    F: Future<Output = Result<Response, Error>> + Send + 'static,
{
    Handler::Unary(Box::new(move |context, requests| {
        async move { Ok(Reply::One(function(context, first(requests).await?).await?.encode_to_vec().into())) }.boxed()
    }))
}

fn streaming<Request, Response, Responses, F>(function: fn(Context, Request) -> F) -> Run
where
    Request: Name + Default + 'static,
    Response: Message,
    Responses: Stream<Item = Result<Response, Error>> + Send + 'static,
    F: Future<Output = Result<Responses, Error>> + Send + 'static,
{
    Box::new(move |context, requests| {
        async move {
            let responses = function(context, first(requests).await?).await?;
            Ok(Reply::Stream(responses.map_ok(|response| response.encode_to_vec().into()).boxed()))
        }
        .boxed()
    })
}

fn upload<Request, Response, F>(function: fn(Context, BoxStream<'static, Result<Request, Error>>) -> F) -> Handler
where
    Request: Name + Default + 'static,
    Response: Message,
    F: Future<Output = Result<Response, Error>> + Send + 'static,
{
    Handler::Upload(Box::new(move |context, requests| {
        let requests = requests.map(|request| decode(request?)).boxed();
        async move { Ok(Reply::One(function(context, requests).await?.encode_to_vec().into())) }.boxed()
    }))
}

#[test]
fn every_rpc_of_the_api_has_a_row() {
    assert_eq!(Vec::from_iter(OPERATIONS.iter().map(|it| it.name)), Vec::from_iter(cidrd::proto::methods()));
}
