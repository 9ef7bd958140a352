//! Shows a plan.

use cidrd::{
    AdoptRequest, Cidr, DEFAULT_SPACE, PoolSpec, Span,
    kubernetes::{POD_LABEL, POD_UID_LABEL},
    wire::listed,
};

use super::plan::{
    group::Group,
    hand_back::{HandBack, Handed},
    layout::Layout,
};
use crate::output::say;

pub fn section(title: &str, lines: impl IntoIterator<Item = String>) {
    for (at, line) in lines.into_iter().enumerate() {
        if at == 0 {
            say(format!("  {title}:"));
        }
        say(format!("    {line}"));
    }
}

/// Adjacent blocks as one.
fn spans(blocks: &[Cidr]) -> Vec<Span> {
    blocks
        .chunk_by(|a, b| a.is_followed_by(*b))
        .filter_map(|run| Span::new(run.first()?.address(), run.last()?.last_address()).ok())
        .collect()
}

pub fn pool(spec: &PoolSpec) -> String {
    let details = [
        ("in", listed(&spec.parent)),
        ("space", listed(Some(&spec.space).filter(|space| *space != DEFAULT_SPACE))),
        ("gateway", listed(&spec.gateways)),
        ("excluding", listed(&spec.exclusions)),
    ];
    let details =
        details.iter().filter(|(_, value)| !value.is_empty()).map(|(word, value)| format!("; {word} {value}"));
    format!("{}: {}{}", spec.name, listed(spans(&spec.ranges)), String::from_iter(details))
}

fn adoption(request: &AdoptRequest) -> String {
    let holder = match (request.labels.get(POD_LABEL), request.labels.get(POD_UID_LABEL)) {
        (Some(pod), Some(_)) => format!("pod {pod}"),
        (Some(pod), None) => format!("pod {pod}, which is gone; kept until you release it"),
        (None, _) => format!("{}; kept until you release it", request.owner),
    };
    format!("{}: {holder}", listed(request.blocks.iter().map(|block| block.address())))
}

pub fn forward(group: &Group, layout: &Layout, adoptions: &[AdoptRequest]) {
    section("Pools", layout.pools.iter().map(pool));
    let mut adoptions = Vec::from_iter(adoptions);
    adoptions.sort_by_key(|request| &request.blocks);
    section("Adoptions", adoptions.into_iter().map(adoption));
    let sections = group.networks.iter().zip(&layout.pool_names).filter(|(network, _)| !network.is_rewritten());
    section("New ipam sections", sections.map(|(it, pool)| format!("{}: {}", it.path(), it.new_section(pool))));
    let keys = group.networks.iter().flat_map(|it| it.notes.iter().map(|note| format!("{}: {note}", it.path())));
    section("Not translated", keys);
    section("Changes", layout.notes.clone());
}

pub fn back(group: &Group, layout: &Layout, back: &HandBack) {
    section("Pools to pause", layout.existing.iter().map(|it| pool(&it.spec)));
    let entry = |Handed { address, entry, .. }: &Handed| match &*entry.podref {
        "" => format!("{address}: {}; kept until you remove it from the IPPool", entry.id),
        pod => format!("{address}: pod {pod}"),
    };
    section("IPPools to write", back.ip_pools.iter().map(|it| format!("{}/{}", it.namespace, it.name)));
    section("Entries for whereabouts", back.addresses.iter().map(entry));
    section("Old ipam sections to restore", group.networks.iter().filter(|it| it.is_rewritten()).map(|it| it.path()));
}
