//! Where earlier imports put each VRF, as the labels of their pools and allocations tell.

use std::collections::BTreeSet;

use cidrd::{Filter, Labels, Pool};
use futures::TryStreamExt;

use super::names::{IMPORTED_LABEL, SECTION_LABEL, VRF_LABEL};
use crate::{failure::Failure, session::Session};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Placement {
    pub source: String,
    pub vrf: Option<String>,
    pub section: Option<String>,
    pub space: String,
}

pub async fn placements(session: &Session, pools: &[Pool]) -> Result<BTreeSet<Placement>, Failure> {
    let mut placements = BTreeSet::new();
    placements.extend(pools.iter().filter_map(|Pool { spec, .. }| placement(&spec.space, &spec.labels)));
    let imported = Filter::all_spaces().selector(IMPORTED_LABEL.parse().expect("a label's key is a selector"));
    let mut pages = session.client.allocation_pages(imported);
    while let Some(page) = pages.try_next().await? {
        placements.extend(page.items.iter().filter_map(|it| placement(&it.space, &it.labels)));
    }
    Ok(placements)
}

fn placement(space: &str, labels: &Labels) -> Option<Placement> {
    let label = |key| labels.get(key).map(str::to_owned);
    let (source, vrf, section) = (label(IMPORTED_LABEL)?, label(VRF_LABEL), label(SECTION_LABEL));
    Some(Placement { source, vrf, section, space: space.to_owned() })
}
