//! What to do to each pool. Nothing here calls the server.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{
    CreatePoolRequest, DeletePoolRequest, OUT_OF_SCOPE, Pool, PoolField, PoolKind, PoolSpec, UpdatePoolRequest,
    cidr_index::CidrIndex,
    pool_document::{PoolDocument, Unchangeable, add_missing, without},
};

use super::{
    comparison::Comparison,
    declared::{Entry, Key, key},
    mark,
};
use crate::failure::Failure;

pub struct Step<'a> {
    pub key: &'a Key,
    pub action: Action<'a>,
}

pub enum Action<'a> {
    Create(CreatePoolRequest),
    Update(&'a PoolSpec, UpdatePoolRequest),
    Unchanged,
    Delete(DeletePoolRequest),
    /// The file no longer names it, but it cannot go, for this reason.
    Keep(String),
}

impl Action<'_> {
    /// The settings that go to the server.
    pub fn sent(&self) -> Option<&PoolSpec> {
        match self {
            Self::Create(request) => Some(&request.spec),
            Self::Update(_, request) => Some(&request.spec),
            Self::Unchanged | Self::Delete(_) | Self::Keep(_) => None,
        }
    }
}

/// A step for each pool that the file declares, parents first.
pub fn declared(comparison: &Comparison) -> Result<Vec<Step<'_>>, Failure> {
    let (mut steps, mut problems) = (Vec::new(), Vec::new());
    for (key, pool) in parents_first(&comparison.declared.pools)? {
        let action = check_parent(comparison, key, &pool.value).and_then(|()| match comparison.pools.get(key) {
            Some(current) => update(comparison, &pool.value, current).map_err(|error| error.to_string()),
            None => Ok(create(comparison, &pool.value)),
        });
        match action {
            Ok(action) => steps.push(Step { key, action }),
            Err(problem) => problems.push(format!("{}: {problem}", pool.place)),
        }
    }
    if problems.is_empty() {
        problems = overlaps(comparison, &steps);
    }
    if problems.is_empty() { Ok(steps) } else { Err(Failure::Input(problems)) }
}

/// Those with a range that the file does not spell out. With `--absorb`, the server would give its pool another parent
/// than the file names.
fn overlaps(comparison: &Comparison, steps: &[Step]) -> Vec<String> {
    let sent = BTreeMap::from_iter(steps.iter().filter_map(|step| Some((step.key.clone(), step.action.sent()?))));
    let overlaps = comparison.declared.overlapping_siblings(|key, _| {
        let spec = sent.get(key).copied().or(comparison.pools.get(key).map(|pool| &pool.spec));
        spec.map_or(&[][..], |spec| &spec.ranges[..])
    });
    let fix = "a range that was carved or that an agent added stays, so make one pool the `parent` of the other";
    overlaps.into_iter().map(|problem| format!("{problem}; {fix}")).collect()
}

fn create<'a>(comparison: &Comparison, document: &PoolDocument) -> Action<'a> {
    let mut request = CreatePoolRequest::from(document.clone());
    set_mark(&mut request.spec, comparison.marks.own());
    request.spec.paused |= comparison.options.paused;
    request.absorb = comparison.options.absorb && !request.spec.ranges.is_empty();
    Action::Create(request)
}

fn update<'a>(comparison: &Comparison, document: &PoolDocument, current: &'a Pool) -> Result<Action<'a>, Unchangeable> {
    let mut wanted = document.clone().applied_to(&current.spec)?;
    // A pool that the caller can see is not the hidden parent, so naming it asks for a move.
    if document.parent.as_ref().is_some_and(|parent| comparison.knows_pool(&current.spec.space, parent)) {
        wanted.parent.clone_from(&document.parent);
    }
    if comparison.options.paused {
        let had: CidrIndex<()> = current.spec.ranges.iter().map(|&range| (range, ())).collect();
        wanted.paused |= current.spec.paused || wanted.ranges.iter().any(|&range| !without(range, &had).is_empty());
    }
    let mark = current.spec.labels.get(mark::LABEL);
    set_mark(&mut wanted, if current.spec.management.is_some() { mark } else { comparison.mark_after(mark) });
    let (mut fields, reparent) = (current.spec.differences(&wanted), wanted.parent != current.spec.parent);
    if fields.is_empty() && !reparent {
        return Ok(Action::Unchanged);
    }
    let has_new_ranges = fields.contains(&PoolField::Ranges);
    if has_new_ranges {
        // Unless it is sent these, the server drops those of a removed range, though the file still has them.
        add_missing(&mut fields, [PoolField::Gateways, PoolField::DrainingRanges]);
    }
    let absorb = comparison.options.absorb && has_new_ranges;
    let mut request = UpdatePoolRequest::new(wanted, fields);
    (request.revision, request.reparent, request.absorb) = (Some(current.revision.clone()), reparent, absorb);
    Ok(Action::Update(&current.spec, request))
}

/// A pool with no room for the label goes without, and so is never pruned.
fn set_mark(spec: &mut PoolSpec, mark: Option<&str>) {
    if let Some(mark) = mark.filter(|_| spec.labels.iter().len() < cidrd::limits::LABELS) {
        spec.labels.insert(mark::LABEL, mark);
    }
}

fn check_parent(comparison: &Comparison, (space, name): &Key, document: &PoolDocument) -> Result<(), String> {
    let parent_kind = document.parent.as_ref().map(|parent| {
        let parent = key(space, parent);
        let declared = comparison.declared.pools.get(&parent).map(|pool| pool.value.kind);
        declared.or(comparison.pools.get(&parent).map(|pool| pool.spec.kind))
    });
    // The server judges a parent that the caller cannot see.
    let may_be_slice = parent_kind.is_some_and(|kind| kind != Some(PoolKind::Blocks));
    if parent_kind == Some(Some(PoolKind::Addresses)) && document.kind != PoolKind::Addresses {
        return Err(format!("pool {name}: the child of an address pool is a slice of it; write `kind: addresses`"));
    }
    if document.has_spans() && !may_be_slice {
        return Err(format!("pool {name}: FIRST-LAST is for a child of an address pool; write CIDRs"));
    }
    if document.parent.as_deref() == Some(OUT_OF_SCOPE) && !comparison.pools.contains_key(&key(space, name)) {
        return Err(format!(
            "pool {name}: its parent was hidden from whoever printed this file; write the parent's name"
        ));
    }
    Ok(())
}

/// Otherwise in the order of the file, with carves last.
fn parents_first(pools: &BTreeMap<Key, Entry<PoolDocument>>) -> Result<Vec<(&Key, &Entry<PoolDocument>)>, Failure> {
    let (mut ready, mut waiting) = (BTreeMap::new(), BTreeMap::<Key, Vec<_>>::new());
    for (own @ (space, _), pool) in pools {
        let ranked = ((!pool.value.carve.is_empty(), pool.position), (own, pool));
        match pool.value.parent.as_ref().map(|parent| key(space, parent)).filter(|it| pools.contains_key(it)) {
            Some(parent) => waiting.entry(parent).or_default().push(ranked),
            None => ready.extend([ranked]),
        }
    }
    let mut ordered = Vec::with_capacity(pools.len());
    while let Some((_, (key, pool))) = ready.pop_first() {
        ready.extend(waiting.remove(key).unwrap_or_default());
        ordered.push((key, pool));
    }
    let Some(mut stuck) = waiting.keys().next().cloned() else { return Ok(ordered) };
    // It may only hang below the circle.
    let mut seen = BTreeSet::new();
    while seen.insert(stuck.clone()) {
        stuck.1 = pools[&stuck].value.parent.clone().unwrap_or_default();
    }
    Err(Failure::input(format!("{}: pool {} is its own ancestor", pools[&stuck].place, stuck.1)))
}

/// With `goes_back`, a pool that stays would get its addresses.
fn reason_to_keep(Pool { spec, usage, .. }: &Pool, goes_back: bool) -> Option<String> {
    let held = usage.iter().map(|usage| usage.held).sum::<u64>();
    let cooling = usage.iter().map(|usage| usage.cooling).sum::<u64>();
    if held > 0 {
        Some(format!("it holds {held} block(s)"))
    } else if spec.paused {
        Some("it is paused".into())
    } else if cooling > 0 {
        Some(format!("it has {cooling} block(s) cooling down"))
    } else if goes_back && (spec.draining || !spec.draining_ranges.is_empty()) {
        Some("it is draining; `cidrctl pool delete` lets its parent grant there again".into())
    } else {
        None
    }
}

/// A step for each pool that the file made and no longer names.
pub fn leftovers<'a>(comparison: &'a Comparison) -> Vec<Step<'a>> {
    let Comparison { declared, marks, pools, .. } = comparison;
    let others = pools.iter().filter(|(key, _)| !declared.pools.contains_key(key));
    let leftovers = BTreeMap::from_iter(others.clone().filter(|(_, pool)| marks.contains(mark::of_pool(pool))));

    let mut reasons = BTreeMap::new();
    for (&key, pool) in &leftovers {
        let leftover = |name: &String| leftovers.get(&(key.0.clone(), name.clone())).copied();
        let top = std::iter::successors(Some(*pool), |pool| leftover(pool.spec.parent.as_ref()?)).take(leftovers.len());
        let goes_back = top.last().is_some_and(|top| top.spec.parent.is_some());
        reasons.extend(reason_to_keep(pool, goes_back).map(|reason| (key, reason)));
    }
    // Every pool that stays keeps its ancestors, as they will be after this run.
    let others = others.filter(|(key, _)| !leftovers.contains_key(key) || reasons.contains_key(key));
    let mut staying = Vec::from_iter(others.map(|(key, pool)| (key, &pool.spec.parent)));
    staying.extend(declared.pools.iter().map(|(key, pool)| (key, &pool.value.parent)));
    while let Some(((space, child), parent)) = staying.pop() {
        if let Some((&parent, pool)) = parent.as_ref().and_then(|parent| leftovers.get_key_value(&key(space, parent)))
            && !reasons.contains_key(parent)
        {
            reasons.insert(parent, format!("it has the child pool {child}"));
            staying.push((parent, &pool.spec.parent));
        }
    }

    let step = |(key, pool): (&'a Key, &Pool)| {
        let mut request = DeletePoolRequest::new(&key.0, &key.1);
        request.revision = Some(pool.revision.clone());
        Step { key, action: reasons.remove(key).map_or(Action::Delete(request), Action::Keep) }
    };
    leftovers.into_iter().map(step).collect()
}
