//! Seeded random requests.

use std::{ops::Range, time::Duration};

use cidrd::{AllocateRequest, BlockRequest, Cidr, Family, PoolKind, PoolSpec, Span, Strategy};
use fastrand::Rng;

pub const POOLS: [&str; 5] = ["p", "q", "r", "s", "t"];
pub const OWNERS: u8 = 10;

/// Makes commands within 64 addresses of each family, at the bottom or the very top of it.
pub struct Dice {
    pub random: Rng,
    pub at_top: bool,
}

impl Dice {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    pub fn sometimes<T>(&mut self, one_in: u8, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.random.u8(..one_in) == 0).then(|| make(self))
    }

    pub fn length(&mut self, family: Family, host_bits: Range<u8>) -> u8 {
        family.width() - self.random.u8(host_bits)
    }

    pub fn block(&mut self, family: Family, host_bits: Range<u8>) -> Cidr {
        let base = if self.at_top { family.host_mask(0) - 63 } else { 0 };
        Cidr::from_bits(family, base + self.random.u128(..64), self.length(family, host_bits))
    }

    pub fn any_block(&mut self, host_bits: Range<u8>) -> Cidr {
        let family = self.pick(Family::ALL);
        self.block(family, host_bits)
    }

    /// The block itself, or a half or a quarter of it.
    pub fn inside(&mut self, block: Cidr) -> Cidr {
        let bits = self.random.u128(block.first_bits()..=block.last_bits());
        Cidr::from_bits(block.family(), bits, block.prefix_length() + self.random.u8(..3))
    }

    /// The block itself, or the one of twice its size.
    pub fn around(&mut self, block: Cidr) -> Cidr {
        let length = (block.prefix_length() - self.random.u8(..2)).max(block.family().width() - 6);
        Cidr::from_bits(block.family(), block.first_bits(), length)
    }

    /// The range made smaller, larger, or into its halves.
    pub fn resized(&mut self, range: Cidr) -> Vec<Cidr> {
        let half = |bits| Cidr::from_bits(range.family(), bits, range.prefix_length() + 1);
        let choices = [
            vec![self.inside(range)],
            vec![self.around(range)],
            vec![half(range.first_bits()), half(range.last_bits())],
        ];
        self.pick(&choices)
    }

    pub fn families(&mut self) -> Vec<Family> {
        use Family::{Ipv4, Ipv6};
        self.pick(&[vec![Ipv4], vec![Ipv6], vec![Ipv4, Ipv6], vec![Ipv6, Ipv4]])
    }

    pub fn owner(&mut self) -> String {
        format!("owner-{}", self.random.u8(..OWNERS))
    }

    pub fn uid(&mut self) -> Option<String> {
        self.sometimes(3, |dice| dice.pick(&["first", "second"]).to_owned())
    }

    pub fn ttl(&mut self) -> Option<Duration> {
        self.sometimes(2, |dice| Duration::from_secs(dice.pick(&[1, 4, 4, 15, 40])))
    }

    pub fn description(&mut self) -> String {
        self.pick(&["", "", "web", "mail"]).to_owned()
    }

    pub fn pool(&mut self) -> PoolSpec {
        let ranges: Vec<_> = (0..self.random.u8(1..4)).map(|_| self.any_block(2..6)).collect();
        let mut spec = PoolSpec::new(self.pick(&POOLS), ranges);
        spec.kind = self.sometimes(5, |_| PoolKind::Addresses).unwrap_or_default();
        for &family in Family::ALL.iter().filter(|_| spec.kind == PoolKind::Blocks).collect::<Vec<_>>() {
            spec.set_prefix_length(family, self.length(family, 0..3));
        }
        let (family, gateway) = (self.pick(Family::ALL), spec.ranges[0].last_address());
        let ends = [self.block(family, 0..1).address(), self.block(family, 0..1).address()];
        spec.exclusions.extend(self.sometimes(4, |_| Span::new(ends[0].min(ends[1]), ends[0].max(ends[1])).unwrap()));
        spec.exclusions.extend(self.sometimes(3, |dice| Span::from(dice.any_block(0..2))));
        spec.gateways.extend(self.sometimes(2, |_| gateway).filter(|_| spec.kind == PoolKind::Addresses));
        spec.draining_ranges.extend(self.sometimes(6, |_| spec.ranges[0]));
        (spec.draining, spec.paused) = (self.random.u8(..12) == 0, self.random.u8(..12) == 0);
        spec.strategy = self.pick(Strategy::ALL);
        spec.cooldown = Duration::from_secs(self.pick(&[0, 0, 5, 30]));
        (spec.auto_select, spec.priority) = (self.random.u8(..4) > 0, self.random.i32(0..2));
        spec.selector = self.pick(&["", "", "rack=a", "rack,!spot"]).parse().unwrap();
        spec.parent = self.sometimes(3, |dice| dice.pick(&POOLS).to_owned());
        spec
    }

    pub fn request(&mut self) -> AllocateRequest {
        let mut request = AllocateRequest::new(self.owner());
        request.pool = self.sometimes(2, |dice| dice.pick(&POOLS).to_owned());
        (request.uid, request.ttl, request.description) = (self.uid(), self.ttl(), self.description());
        request.match_labels.insert("rack", self.pick(&["a", "b"]));
        request.avoid.extend(self.sometimes(4, |dice| dice.any_block(0..4)));
        for family in self.sometimes(2, Self::families).unwrap_or_default() {
            let (exact, length) = (self.block(family, 0..3), self.length(family, 0..4));
            request.blocks.push(self.pick(&[
                BlockRequest::of(family),
                BlockRequest::sized(family, length),
                BlockRequest::exact(exact),
            ]));
        }
        request
    }
}
