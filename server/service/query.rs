//! The filter that lists, watches and history have in common.

use cidrd::{Filter, proto};

use super::error::Error;
use crate::{access::Scope, ledger::limits};

pub fn parse_filter(scope: &Scope, request: &proto::WatchRequest) -> Result<Filter, Error> {
    limits::selector_text(&request.selector)?;
    let filter = Filter::try_from(request)?;
    check_filter(scope, &filter)?;
    Ok(filter)
}

pub fn check_filter(scope: &Scope, filter: &Filter) -> Result<(), Error> {
    limits::filter(filter)?;
    Ok(filter.space.iter().try_for_each(|space| scope.check_space(space))?)
}
