//! Who holds each address. An owner has at most one address of each family, and a host can have many. No I/O.

use std::{collections::HashMap, rc::Rc};

use cidrd::{Cidr, Labels, pool_document::add_missing};

use super::{
    names::IMPORTED_LABEL,
    source::{Address, LABEL_BYTES},
    summary::{Effect, Summary},
};
use crate::adopt::{
    entry::{Entry, Notes},
    held::{Held, Question},
    report::Report,
};

const NO_HOST: &str = "unnamed";

/// What [`entries`] must know of the server.
pub fn questions(addresses: &[Address]) -> impl Iterator<Item = (Rc<str>, Question)> {
    addresses.iter().flat_map(|address| {
        let names = [by_host(address), by_interface(address), Some(by_address(address))].into_iter().flatten();
        let questions = names.map(Question::Owner).chain([Question::Address(address.address.into())]);
        questions.map(|question| (address.space.clone(), question))
    })
}

/// Several devices can share an address, as with anycast or VRRP. One holder keeps it from being granted.
pub fn drop_repeats(addresses: &mut Vec<Address>, report: &mut Report, summary: &mut Summary) {
    addresses.sort_unstable_by(|a, b| (&a.space, a.address, a.row).cmp(&(&b.space, b.address, b.row)));
    addresses.dedup_by(|repeat, first| {
        let is_repeat = (&repeat.space, repeat.address) == (&first.space, first.address);
        if is_repeat {
            first.is_gateway |= repeat.is_gateway;
            report.warn(repeat.row, format!("left out, since row {} has {} too", first.row, first.address));
            summary.count(&repeat.space, Effect::LeftOut);
        }
        is_repeat
    });
}

/// One for each owner, in the order of the rows. Each has the blocks that its owner already holds.
pub fn entries(mut addresses: Vec<Address>, held: &Held, report: &mut Report) -> Vec<Entry> {
    addresses.sort_unstable_by(|a, b| (&a.space, &a.host, &a.interface).cmp(&(&b.space, &b.host, &b.interface)));
    let owners = owners(&addresses, held, report);
    let entry = |(Address { row, space, address, notes, .. }, owner)| Entry {
        row,
        space,
        owner,
        blocks: vec![Cidr::from(address)],
        notes,
    };
    let mut entries = Vec::from_iter(addresses.into_iter().zip(owners).map(entry));
    entries.sort_unstable_by(|a, b| (&a.space, &a.owner, &a.blocks).cmp(&(&b.space, &b.owner, &b.blocks)));
    entries.dedup_by(|ipv6, ipv4| {
        let is_pair = (&ipv6.space, &ipv6.owner) == (&ipv4.space, &ipv4.owner);
        if is_pair {
            (ipv4.row, ipv4.notes) = (ipv4.row.min(ipv6.row), paired(&ipv4.notes, ipv6, report));
            ipv4.blocks.append(&mut ipv6.blocks);
        }
        is_pair
    });
    entries.sort_unstable_by_key(|entry| entry.row);
    entries
}

/// The file may be a part of the export, and lack an owner's other address.
pub fn keep_other_family(entry: &mut Entry, held: &Held) {
    let blocks = held.get(&entry.key()).into_iter().flat_map(|holding| holding.blocks.iter().copied());
    let others = Vec::from_iter(blocks.filter(|block| entry.blocks.iter().all(|it| it.family() != block.family())));
    add_missing(&mut entry.blocks, others);
}

/// For addresses that are sorted by space, host and interface.
fn owners(addresses: &[Address], held: &Held, report: &mut Report) -> Vec<Rc<str>> {
    let (imported, mut owners) = (imported_holders(held), Vec::with_capacity(addresses.len()));
    // The device `a/b` and the interface `b` of `a` want one name. This has a row of those that got it.
    let mut claims = HashMap::new();
    for of_host in addresses.chunk_by(|a, b| (&a.space, &a.host) == (&b.space, &b.host)) {
        for of_interface in of_host.chunk_by(|a, b| a.interface == b.interface) {
            for address in of_interface {
                let block = Cidr::from(address.address);
                let blocks_of =
                    |owner: &Rc<str>| held.get(&(address.space.clone(), owner.clone())).map(|it| &it.blocks);
                let names = [by_host(address), by_interface(address), Some(by_address(address))];
                let namesake =
                    names.iter().flatten().find(|name| blocks_of(name).is_some_and(|it| it.contains(&block)));
                // An address keeps its owner, since a second one would be a conflict.
                let holder = namesake.or_else(|| {
                    let holder = *imported.get(&(&*address.space, block))?;
                    let fix = "`cidrctl transfer` renames an owner";
                    report.warn(
                        address.row,
                        format!("{} stays with {holder:?}, from an earlier import; {fix}", address.address),
                    );
                    Some(holder)
                });
                let [host, interface, _] = &names;
                let mut claim = |name: &Rc<str>, row: usize| match name.rsplit_once('/') {
                    None => true,
                    // HOST/ADDRESS is kept as the fallback owner of that address.
                    Some((_, end)) if cidrd::parse_address(end).is_ok() => false,
                    Some(_) => *claims.entry((&address.space, name.clone())).or_insert(row) == row,
                };
                let short = || {
                    [(host, of_host), (interface, of_interface)].into_iter().find_map(|(name, sharers)| {
                        let name = name.as_ref().filter(|name| fit_one_owner(sharers) && blocks_of(name).is_none())?;
                        claim(name, sharers[0].row).then_some(name)
                    })
                };
                owners.push(holder.or_else(short).cloned().unwrap_or_else(|| by_address(address)));
            }
        }
    }
    owners
}

/// Of several holders, always the same one.
fn imported_holders(held: &Held) -> HashMap<(&str, Cidr), &Rc<str>> {
    let mut holders = HashMap::new();
    for ((space, owner), holding) in
        held.iter().filter(|(_, it)| it.notes.labels().any(|(key, _)| key == IMPORTED_LABEL))
    {
        for &block in &holding.blocks {
            let holder = holders.entry((&**space, block)).or_insert(owner);
            *holder = owner.min(holder);
        }
    }
    holders
}

fn fit_one_owner(addresses: &[Address]) -> bool {
    match addresses {
        [_] => true,
        [a, b] => a.address.is_ipv4() != b.address.is_ipv4(),
        _ => false,
    }
}

fn by_host(address: &Address) -> Option<Rc<str>> {
    address.host.as_deref().map(Rc::from)
}

fn by_interface(Address { host, interface, .. }: &Address) -> Option<Rc<str>> {
    Some(format!("{}/{}", host.as_ref()?, interface.as_ref()?).into())
}

fn by_address(Address { host, address, .. }: &Address) -> Rc<str> {
    format!("{}/{address}", host.as_deref().unwrap_or(NO_HOST)).into()
}

/// The notes of one owner's two rows. Where they differ, the IPv6 row's get labels of their own.
fn paired(ipv4: &Notes, Entry { row, notes: ipv6, .. }: &Entry, report: &mut Report) -> Notes {
    let mut labels: Labels = ipv6.labels().chain(ipv4.labels()).collect();
    let (description, other) = match (ipv4.description(), ipv6.description()) {
        ("", text) | (text, "") => (text, None),
        (first, second) => (first, (first != second).then_some(("description", second))),
    };
    let differing = Vec::from_iter(ipv6.labels().filter(|&(key, value)| labels.get(key) != Some(value)));
    for (column, value) in other.into_iter().chain(differing) {
        let key = format!("ipv6-{column}");
        if !Labels::is_valid_key(&key) || labels.iter().len() >= cidrd::limits::LABELS {
            report.warn(*row, format!("the column {column} is kept only from the IPv4 row, since {key} does not fit"));
            continue;
        }
        if value.len() > LABEL_BYTES {
            report.warn(*row, format!("only the first {LABEL_BYTES} bytes of the column {column} are kept"));
        }
        labels.insert(key, &value[..value.floor_char_boundary(LABEL_BYTES)]);
    }
    Notes::new(description, &labels)
}
