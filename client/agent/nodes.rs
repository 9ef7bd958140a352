//! The Nodes that the agent knows, and who among them has which addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use cidrd::{Cidr, Count, cidr_index::CidrIndex};

use crate::node::Node;

#[derive(Default)]
pub struct Nodes {
    known: BTreeMap<String, Known>,
    blocks: CidrIndex<String>,
    addresses: CidrIndex<String>,
    changed: BTreeSet<String>,
}

struct Known {
    node: Rc<Node>,
    /// The blocks of a patch that was sent, and so may be on the Node by now.
    claim: Vec<Cidr>,
    since: Instant,
}

impl Known {
    fn blocks_in_use(&self) -> &[Cidr] {
        if self.node.blocks.is_empty() { &self.claim } else { &self.node.blocks }
    }
}

impl Nodes {
    pub fn get(&self, name: &str) -> Option<Rc<Node>> {
        self.known.get(name).map(|known| known.node.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.known.values().map(|known| &known.node)
    }

    /// The blocks that a Node has, or may have.
    pub fn blocks_in_use(&self, name: &str) -> Vec<Cidr> {
        self.known.get(name).map(|known| known.blocks_in_use().to_vec()).unwrap_or_default()
    }

    /// The Nodes that have, or may have, a block that overlaps `cidr`.
    pub fn holders_of(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &Rc<Node>)> {
        self.blocks.overlapping(cidr).filter_map(|(block, name)| Some((block, &self.known.get(name)?.node)))
    }

    pub fn known_for(&self, name: &str) -> Option<Duration> {
        self.known.get(name).map(|known| known.since.elapsed())
    }

    /// How many of a range's blocks of this size overlap a Node's block or a service range, and how many it has.
    pub fn usage(&self, range: Cidr, length: u8, services: &[Cidr]) -> (Count, Count) {
        let blocks_in = |cidr: Cidr| Count::from(1).times_two_to_the(length - cidr.prefix_length());
        let taken = self
            .holders_of(range)
            .map(|(block, _)| block)
            .chain(services.iter().copied().filter(|service| service.overlaps(range)));
        let widened = |cidr: Cidr| Cidr::from_bits(range.family(), cidr.first_bits(), cidr.prefix_length().min(length));
        let mut touched: Vec<_> = taken.map(|cidr| if cidr.contains(range) { range } else { widened(cidr) }).collect();
        touched.sort();
        touched.dedup_by(|later, earlier| earlier.contains(*later));
        (touched.into_iter().map(blocks_in).sum(), blocks_in(range))
    }

    /// The Nodes' own addresses within `cidr`.
    pub fn addresses_in(&self, cidr: Cidr) -> impl Iterator<Item = (IpAddr, &Rc<Node>)> {
        self.addresses.within(cidr).filter_map(|(address, name)| Some((address.address(), &self.known.get(name)?.node)))
    }

    /// The names of the Nodes that came, changed or went since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<String> {
        mem::take(&mut self.changed)
    }

    pub fn update(&mut self, mut node: Node) {
        let same = self.known.get(&node.name).filter(|known| known.node.uid == node.uid);
        // Blocks are written once, so a report without them is only an old one.
        if let Some(known) = same.filter(|_| node.blocks.is_empty()) {
            node.blocks.clone_from(&known.node.blocks);
        }
        if same.is_none_or(|known| *known.node != node) {
            let claim = same.filter(|_| node.blocks.is_empty()).map(|known| known.claim.clone()).unwrap_or_default();
            let since = same.map_or_else(Instant::now, |known| known.since);
            self.changed.insert(node.name.clone());
            self.put(Known { node: node.into(), claim, since });
        }
    }

    /// Forgets this incarnation of a Node, but not a later one.
    pub fn remove(&mut self, node: &Node) {
        if self.is_current(node) {
            self.take(&node.name);
            self.changed.insert(node.name.clone());
        }
    }

    /// Notes that a Node has been seen to have blocks, ahead of the watch.
    pub fn learn_blocks(&mut self, node: &Node, blocks: Vec<Cidr>) {
        if let Some(known) = self.get(&node.name).filter(|known| known.uid == node.uid) {
            self.update(Node { blocks, ..Node::clone(&known) });
        }
    }

    /// The last guard before a patch. It fails with a Node that has, or may have, one of the blocks.
    pub fn claim(&mut self, node: &Node, blocks: &[Cidr]) -> Result<(), (Cidr, Rc<Node>)> {
        let mut holders = blocks.iter().flat_map(|&block| self.holders_of(block));
        if let Some((block, holder)) = holders.find(|(_, holder)| holder.name != node.name) {
            return Err((block, holder.clone()));
        }
        drop(holders);
        if let Some(known) = self.known.get(&node.name).filter(|known| known.node.uid == node.uid) {
            self.put(Known { node: known.node.clone(), claim: blocks.to_vec(), since: known.since });
        }
        Ok(())
    }

    fn is_current(&self, node: &Node) -> bool {
        self.known.get(&node.name).is_some_and(|known| known.node.uid == node.uid)
    }

    fn put(&mut self, known: Known) {
        let name = known.node.name.clone();
        self.take(&name);
        known.blocks_in_use().iter().for_each(|&block| self.blocks.insert(block, name.clone()));
        known.node.addresses.iter().for_each(|&address| self.addresses.insert(address.into(), name.clone()));
        self.known.insert(name, known);
    }

    fn take(&mut self, name: &str) {
        if let Some(known) = self.known.remove(name) {
            known.blocks_in_use().iter().for_each(|&block| self.blocks.remove(block, name.to_owned()));
            known.node.addresses.iter().for_each(|&address| self.addresses.remove(address.into(), name.to_owned()));
        }
    }
}
