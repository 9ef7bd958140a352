//! Tells a page when to load itself again.

use std::time::Duration;

use axum::extract::{Path, Query};
use cidrd::{Reason, proto};
use futures::TryStreamExt;
use http::StatusCode;
use serde::Deserialize;

use super::{page::Failure, visit::Visit};

/// The script takes a silence that is much longer for a lost connection.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    after: u64,
    epoch: String,
    owner: String,
    address: String,
}

/// 200 once something has changed, or 204 if nothing has for a while.
pub async fn wait(
    visit: Visit,
    Path(space): Path<String>,
    Query(question): Query<Question>,
) -> Result<StatusCode, Failure> {
    let Question { after, epoch, owner, address } = question;
    let request = proto::WatchRequest { revision: Some(after), epoch, space, owner, address, ..Default::default() };
    let change = async {
        let messages = visit.stream::<_, proto::WatchResponse>(request).await?;
        messages.try_any(async |message| !message.events.is_empty()).await
    };
    match tokio::time::timeout(PATIENCE, change).await {
        Ok(Err(error)) if !error.is(Reason::RevisionUnavailable) => Err(error.into()),
        Ok(_) => Ok(StatusCode::OK),
        Err(_) => Ok(StatusCode::NO_CONTENT),
    }
}
