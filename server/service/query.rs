//! The filter that lists, watches and history have in common.

use cidrd::{Filter, proto};

use super::error::Error;
use crate::{access::Scope, ledger::limits};

pub fn parse_filter(scope: &Scope, request: &proto::WatchRequest) -> Result<Filter, Error> {
    limits::selector_text(&request.selector)?;
    let filter = Filter::try_from(request)?;
    limits::filter(&filter)?;
    filter.space.iter().try_for_each(|space| scope.check_space(space))?;
    Ok(filter)
}
