//! Random pools and allocations come back the same from the wire, the store and a backup.

use std::{collections::BTreeMap, time::Duration, time::SystemTime};

use cidrd::{
    Allocation, Block, Cidr, CreatePoolRequest, Family, Management, Pool, PoolField, PoolKind, PoolSpec, Revision,
    Span, Strategy,
    pool_document::PoolDocument,
    wire::{Decode, Encode},
};
use fastrand::Rng;
use prost::Message;

use super::{Contents, Exporter, Importer};
use crate::store::record;

fn text(random: &mut Rng) -> String {
    (0..random.usize(1..9)).map(|_| random.choice(['a', 'ß', '"', '\\', '=', '語']).unwrap()).collect()
}

fn labels(random: &mut Rng) -> BTreeMap<String, String> {
    (0..random.u8(..3)).map(|at| (format!("example.com/k{at}"), text(random))).collect()
}

fn block(random: &mut Rng, family: Family, host_bits: u8) -> Cidr {
    Cidr::from_bits(family, random.u128(..) & family.host_mask(0), family.width() - host_bits)
}

/// It names every field, so a new one does not compile until it is given values here.
fn pool(random: &mut Rng, revision: Revision) -> Pool {
    let ranges = Vec::from_iter(Family::ALL.iter().map(|&family| block(random, family, 12)));
    let kind = *random.choice(PoolKind::ALL).unwrap();
    let mut length = |family: Family| Some(family.width() - if kind == PoolKind::Blocks { random.u8(..8) } else { 0 });
    let (ipv4_prefix_length, ipv6_prefix_length) = (length(Family::Ipv4), length(Family::Ipv6));
    let exclusions = vec![Span::from(block(random, Family::Ipv6, 3)), "10.0.0.3-10.0.1.7".parse().unwrap()];
    let mut management = Management::by(text(random));
    (management.ranges, management.exclusions) = (ranges[1..].to_vec(), exclusions[random.usize(..2)..].to_vec());
    let document = PoolDocument {
        name: format!("pool-{}", random.u32(..)),
        space: Some(format!("space-{}", random.u32(..))),
        kind,
        parent: random.bool().then(|| "parent".into()),
        carve: Vec::new(),
        ipv4_prefix_length,
        ipv6_prefix_length,
        exclusions,
        gateways: ranges.iter().filter(|_| kind == PoolKind::Addresses).map(|range| range.last_address()).collect(),
        draining_ranges: Some(ranges[..random.usize(..3)].to_vec().into()),
        draining: random.bool(),
        paused: Some(random.bool()),
        strategy: *random.choice(Strategy::ALL).unwrap(),
        cooldown: Duration::from_nanos(random.u64(..1 << 50)),
        auto_select: random.bool(),
        selector: random.choice(["", "rack=a", "rack in (a,b),!spot"]).unwrap().parse().unwrap(),
        priority: random.i32(..),
        labels: labels(random),
        description: text(random),
        management: random.bool().then_some(management),
        ranges: ranges.into(),
    };
    Pool::new(CreatePoolRequest::from(document).spec, revision)
}

fn allocation(random: &mut Rng, revision: Revision) -> Allocation {
    let created = SystemTime::UNIX_EPOCH + Duration::from_nanos(random.u64(..1 << 62));
    let mut allocation = Allocation::new(format!("space-{}", random.u32(..)), text(random), created);
    for &family in &Family::ALL[random.usize(..2)..] {
        let mut held = Block::from(block(random, family, 0));
        (held.pool, held.former_pool) = (random.bool().then(|| "pods".into()), random.bool().then(|| "old".into()));
        (held.subnet, held.conflict) = (Cidr::around(held.cidr.address(), 20).filter(|_| random.bool()), random.bool());
        held.gateway = held.subnet.map(Cidr::address);
        allocation.blocks.push(held);
    }
    (allocation.labels, allocation.uid) = (labels(random).into_iter().collect(), random.bool().then(|| text(random)));
    allocation.revision = revision;
    allocation.description = text(random);
    allocation.expiry =
        random.bool().then(|| crate::ledger::expiry::after(Duration::from_nanos(random.u64(1..1 << 50)), created));
    allocation
}

fn through_bytes<M: Message + Default>(message: M) -> M {
    M::decode(&*message.encode_to_vec()).unwrap()
}

#[test]
fn pools_and_allocations_survive_the_wire_the_store_and_a_backup() {
    let mut varied = Vec::new();
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let revision = Revision::new("epoch", random.u64(1..));
        let (mut pool, mut allocation) =
            (pool(&mut random, revision.clone()), allocation(&mut random, revision.clone()));
        varied.extend(PoolSpec::default().differences(&pool.spec));

        assert_eq!(through_bytes(record::Pool::from(&pool)).restore(&revision).unwrap(), pool, "seed {seed}");
        assert_eq!(through_bytes(record::Allocation::from(&allocation)).restore(&revision).unwrap(), allocation);

        // Only the server keeps a block's former pool.
        let mut shown = allocation.clone();
        shown.blocks.iter_mut().for_each(|block| block.former_pool = None);
        assert_eq!(through_bytes(pool.encode()).decode("epoch").unwrap(), pool, "seed {seed}");
        assert_eq!(through_bytes(allocation.encode()).decode("epoch").unwrap(), shown, "seed {seed}");

        let mut parent = PoolSpec::new("parent", pool.spec.ranges.clone());
        (parent.space, parent.ipv6_prefix_length) = (pool.spec.space.clone(), Some(120));
        let parent = pool.spec.parent.is_some().then(|| Pool::new(parent, revision.clone()));
        let contents = Contents {
            pools: [pool.clone()].into_iter().chain(parent).map(Into::into).collect(),
            allocations: Box::new([allocation.clone().into()].into_iter()),
            cooling: Box::new(std::iter::empty()),
            cursors: Vec::new(),
            is_partial: false,
            history: None,
            revision,
        };
        let mut importer = Importer::default();
        Exporter::new(contents, SystemTime::UNIX_EPOCH).for_each(|chunk| importer.feed(&chunk.unwrap()).unwrap());
        let (restored, _) = importer.finish(SystemTime::UNIX_EPOCH).unwrap();
        // A restore pauses every pool, and gives new revisions.
        (pool.spec.paused, pool.revision, allocation.revision) = (true, restored.revision.clone(), restored.revision);
        assert_eq!((&restored.pools[0], &restored.allocations[0]), (&pool, &allocation), "seed {seed}");
    }
    assert!(PoolField::ALL.iter().all(|field| varied.contains(field)), "a field was never set");
}
