//! The Nodes that the agent knows, indexed by name, by block and by address.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use cidrd::{Cidr, Count, cidr_index::CidrIndex};

use super::node::Node;

#[derive(Default)]
pub struct NodeIndex {
    known: BTreeMap<String, Known>,
    blocks: CidrIndex<String>,
    addresses: CidrIndex<String>,
    changed: BTreeSet<String>,
}

struct Known {
    node: Rc<Node>,
    /// The blocks of a patch that was sent, and so may be on the Node by now.
    claim: Vec<Cidr>,
    /// When the agent first saw the Node.
    since: Instant,
}

impl Known {
    fn blocks_in_use(&self) -> &[Cidr] {
        if self.node.blocks.is_empty() { &self.claim } else { &self.node.blocks }
    }
}

impl NodeIndex {
    pub fn get(&self, name: &str) -> Option<&Rc<Node>> {
        self.known.get(name).map(|known| &known.node)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.known.values().map(|known| &known.node)
    }

    /// The blocks that a Node has, or may have.
    pub fn blocks_in_use(&self, name: &str) -> &[Cidr] {
        self.known.get(name).map(Known::blocks_in_use).unwrap_or_default()
    }

    /// The Nodes that have, or may have, a block that overlaps `cidr`.
    pub fn holders_of(&self, cidr: Cidr) -> impl Iterator<Item = (Cidr, &Rc<Node>)> {
        self.blocks.overlapping(cidr).filter_map(|(block, name)| Some((block, &self.known.get(name)?.node)))
    }

    /// One of these blocks that another Node than this one has, or may have, and that Node.
    pub fn other_holder(&self, node: &Node, blocks: impl Iterator<Item = Cidr>) -> Option<(Cidr, &Rc<Node>)> {
        blocks.flat_map(|block| self.holders_of(block)).find(|(_, holder)| holder.name != node.name)
    }

    pub fn known_for(&self, name: &str) -> Option<Duration> {
        self.known.get(name).map(|known| known.since.elapsed())
    }

    /// Cuts a range into blocks of one length. Returns how many overlap a Node's block or a service range, and the
    /// total.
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

    pub fn mark_changed(&mut self, name: String) {
        self.changed.insert(name);
    }

    /// Takes in a complete list. Nodes that are not in it are gone.
    pub fn replace_all(&mut self, nodes: Vec<Node>) {
        let names = BTreeSet::from_iter(nodes.iter().map(|node| &node.name));
        let gone = Vec::from_iter(self.iter().filter(|node| !names.contains(&node.name)).cloned());
        gone.iter().for_each(|node| self.remove(node));
        nodes.into_iter().for_each(|node| self.update(node));
    }

    pub fn update(&mut self, mut node: Node) {
        let same = self.known.get(&node.name).filter(|known| known.node.uid == node.uid);
        // Blocks are written once, so a copy of the Node without them is out of date.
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

    /// Forgets this Node, but not a later one of the same name.
    pub fn remove(&mut self, node: &Node) {
        if self.is_current(node) {
            self.take(&node.name);
            self.changed.insert(node.name.clone());
        }
    }

    /// Notes the blocks that a patch or a live read has shown, before the watch does.
    pub fn set_blocks(&mut self, node: &Node, blocks: &[Cidr]) {
        if let Some(known) = self.get(&node.name).filter(|known| known.uid == node.uid) {
            self.update(Node { blocks: blocks.to_vec(), ..Node::clone(known) });
        }
    }

    /// Notes that a patch with these blocks is about to be sent. From now on the Node may have them.
    pub fn claim(&mut self, node: &Node, blocks: Vec<Cidr>) {
        if let Some(known) = self.known.get(&node.name).filter(|known| known.node.uid == node.uid) {
            self.put(Known { node: known.node.clone(), claim: blocks, since: known.since });
        }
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
