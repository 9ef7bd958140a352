//! A form's values as a request, and as the `cidrctl` command that does the same.

use std::{fmt::Display, time::Duration};

use cidrd::{
    AllocateRequest, Allocation, BlockRequest, Cidr, CreatePoolRequest, DEFAULT_SPACE, Labels, Operation, Pool,
    PoolField, PoolKind, PoolSpec, ReleaseRequest, TransferRequest, UpdateAllocationRequest, UpdatePoolRequest, cell,
    parse_address,
    pool_document::{add_missing, parse_size},
    wire::{excerpt, given},
};
use tonic::Code;

use super::form::{Kind, Subject, Values};
use crate::service::Error;

pub struct Request {
    pub operation: Operation,
    pub command: String,
}

/// The words of a command after `cidrctl`.
#[derive(Default)]
struct Command {
    verb: &'static str,
    arguments: Vec<String>,
    flags: Vec<String>,
}

impl Command {
    fn new(verb: &'static str, first: &str) -> Self {
        Self { verb, arguments: vec![first.trim().into()], flags: Vec::new() }
    }

    fn flag<T: Display>(&mut self, name: &str, values: impl IntoIterator<Item = T>) {
        for value in values.into_iter().map(|value| value.to_string()) {
            let apart = if value.starts_with('-') { "=" } else { " " };
            self.flags.push(format!("--{name}{apart}{}", quoted(&value)));
        }
    }

    fn written(mut self, space: &str) -> String {
        self.flag("space", Some(space).filter(|&space| space != DEFAULT_SPACE));
        let arguments = self.arguments.iter().map(|argument| quoted(argument));
        let words: Vec<_> = if self.arguments.iter().any(|argument| argument.starts_with('-')) {
            self.flags.iter().cloned().chain(["--".into()]).chain(arguments).collect()
        } else {
            arguments.chain(self.flags.iter().cloned()).collect()
        };
        format!("cidrctl {} {}", self.verb, words.join(" "))
    }
}

fn quoted(word: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(word).map_or_else(|_| word.into(), Into::into)
}

fn invalid(field: &str, problem: impl Display) -> Error {
    Error::without_reason(Code::InvalidArgument, format!("{field}: {problem}"))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

fn is_size(word: &str) -> bool {
    word.to_lowercase().starts_with("ipv")
}

/// The command for a form that may not be filled in yet, with capitals for what is missing.
pub fn outline(kind: Kind, space: &str, subject: &Subject, values: &Values) -> String {
    let mut values = values.clone();
    for (value, stand_in) in
        [(&mut values.owner, "OWNER"), (&mut values.new_owner, "NEW_OWNER"), (&mut values.name, "NAME")]
    {
        if value.trim().is_empty() {
            *value = stand_in.into();
        }
    }
    let command = Request::new(kind, space, subject, &values).map(|request| request.command).unwrap_or_default();
    match kind {
        _ if command.is_empty() || !values.ranges.trim().is_empty() => command,
        Kind::CreatePool => command + " CIDR",
        Kind::GrowPool => command + " --add-range CIDR",
        _ => command,
    }
}

impl Request {
    pub fn new(kind: Kind, space: &str, subject: &Subject, values: &Values) -> Result<Self, Error> {
        let (operation, command) = match (kind, subject) {
            (Kind::Reserve, _) => reserve(space, values)?,
            (Kind::CreatePool, _) => create_pool(space, values)?,
            (_, Subject::Pool(pool)) => change_pool(kind, pool, values)?,
            (_, Subject::Allocation(held)) => change_allocation(kind, held, values)?,
            (_, Subject::None) => return Err(invalid("owner", "it holds nothing")),
        };
        Ok(Self { operation, command: command.written(space) })
    }
}

fn ttl(values: &Values) -> Result<Option<Duration>, Error> {
    let wrong = |_| invalid("Expires after", format!("{:?} is not a duration such as 30d", excerpt(&values.ttl)));
    given(&values.ttl).map(|text| cidrd::text::parse_duration(&text).map_err(wrong)).transpose()
}

/// A browser sends each line break as two characters.
fn description(values: &Values) -> String {
    values.description.replace("\r\n", "\n")
}

/// A value is written as in a CSV cell, so that one with a line break in it stays as it is.
fn labels(values: &Values) -> Result<Labels, Error> {
    let mut labels = Labels::default();
    for line in values.labels.lines().filter(|line| !line.trim().is_empty()) {
        let pair = line.split_once('=').filter(|(key, _)| labels.get(key.trim()).is_none());
        let (key, value) =
            pair.ok_or_else(|| invalid("Labels", format!("{:?} is not KEY=VALUE with a new key", excerpt(line))))?;
        labels.insert(key.trim(), cell::read(value).unwrap_or_default());
    }
    Ok(labels)
}

fn pairs<'a>(labels: impl Iterator<Item = (&'a str, &'a str)>) -> impl Iterator<Item = String> {
    labels.map(|(key, value)| format!("{key}={value}"))
}

fn reserve(space: &str, values: &Values) -> Result<(Operation, Command), Error> {
    let mut request = AllocateRequest::new(values.owner.trim()).space(space).pool(&values.pool);
    let mut command = Command::new("allocate", &values.owner);
    command.flag("pool", [&values.pool]);
    for word in words(&values.block) {
        let wrong = |problem: &dyn Display| invalid("Address or size", problem);
        if is_size(word) {
            let (family, length) = parse_size(word).map_err(|problem| wrong(&problem))?;
            command.flag("family", [family.as_str().to_lowercase()]);
            command.flag(&format!("{family}-prefix-length").to_lowercase(), [length]);
            request.blocks.push(BlockRequest::sized(family, length));
        } else {
            let cidr = Cidr::parse_block(word).map_err(|problem| wrong(&problem))?;
            command.flag("cidr", [cidr]);
            request.blocks.push(BlockRequest::exact(cidr));
        }
    }
    (request.ttl, request.description, request.labels) = (ttl(values)?, description(values), labels(values)?);
    command.flag("ttl", given(&values.ttl));
    command.flag("description", Some(&request.description).filter(|text| !text.is_empty()));
    command.flag("label", pairs(request.labels.iter()));
    Ok((request.into(), command))
}

fn change_allocation(kind: Kind, held: &Allocation, values: &Values) -> Result<(Operation, Command), Error> {
    let mut update = UpdateAllocationRequest::new(&held.owner).space(&held.space).revision(held.revision.clone());
    let mut command = Command::new("update", &held.owner);
    let operation = match kind {
        Kind::Edit => {
            let (labels, description) = (labels(values)?, description(values));
            command.flag("description", [&description]);
            command.flag("label", pairs(labels.iter().filter(|&(key, value)| held.labels.get(key) != Some(value))));
            command
                .flag("remove-label", held.labels.iter().map(|(key, _)| key).filter(|key| labels.get(key).is_none()));
            (update.labels, update.description) = (Some(labels), Some(description));
            update.into()
        }
        Kind::Renew => {
            update.ttl = Some(ttl(values)?);
            command.flag("ttl", given(&values.ttl));
            command.flags.extend((update.ttl == Some(None)).then(|| "--no-ttl".into()));
            update.into()
        }
        Kind::Transfer => {
            let mut transfer = TransferRequest::new(&held.owner, values.new_owner.trim()).space(&held.space);
            (transfer.ttl, command.verb) = (ttl(values)?, "transfer");
            command.arguments.push(transfer.new_owner.clone());
            command.flag("ttl", given(&values.ttl));
            transfer.revision(held.revision.clone()).into()
        }
        _ => {
            command.verb = "release";
            ReleaseRequest::of(held).into()
        }
    };
    command.flag("revision", [&held.revision]);
    Ok((operation, command))
}

fn cidrs<'a>(words: impl Iterator<Item = &'a str>) -> Result<Vec<Cidr>, Error> {
    words.map(|word| word.parse().map_err(|problem| invalid("Ranges", problem))).collect()
}

fn create_pool(space: &str, values: &Values) -> Result<(Operation, Command), Error> {
    let mut spec = PoolSpec::new(values.name.trim(), cidrs(words(&values.ranges).filter(|word| !is_size(word)))?);
    let gateways =
        words(&values.gateways).map(|word| parse_address(word).map_err(|problem| invalid("Gateways", problem)));
    let kind = given(&values.grants).map(|word| word.parse().map_err(|problem| invalid("It grants", problem)));
    (spec.gateways, spec.kind) = (gateways.collect::<Result<_, _>>()?, kind.transpose()?.unwrap_or_default());
    (spec.space, spec.parent, spec.description) = (space.into(), given(&values.parent), description(values));

    let mut command = Command::new("pool create", &values.name);
    command.arguments.extend(spec.ranges.iter().map(Cidr::to_string));
    command.flag("parent", &spec.parent);
    command.flag("carve", words(&values.ranges).filter(|word| is_size(word)));
    command.flag("kind", Some(spec.kind).filter(|&kind| kind != PoolKind::Blocks));
    command.flag("gateway", &spec.gateways);
    command.flag("description", Some(&spec.description).filter(|text| !text.is_empty()));
    let mut request = CreatePoolRequest::from(spec);
    let sizes = words(&values.ranges).filter(|word| is_size(word)).map(parse_size);
    request.carve = sizes.collect::<Result<_, _>>().map_err(|problem| invalid("Ranges", problem))?;
    Ok((request.into(), command))
}

fn change_pool(kind: Kind, pool: &Pool, values: &Values) -> Result<(Operation, Command), Error> {
    let (mut spec, ranges) = (pool.spec.clone(), cidrs(words(&values.ranges))?);
    let mut command = Command::new("pool drain", &spec.name);
    let field = if kind == Kind::GrowPool {
        command.verb = "pool update";
        command.flag("add-range", &ranges);
        spec.ranges.extend(ranges);
        PoolField::Ranges
    } else if ranges.is_empty() {
        spec.draining = true;
        PoolField::Draining
    } else {
        command.arguments.extend(ranges.iter().map(Cidr::to_string));
        add_missing(&mut spec.draining_ranges, ranges);
        PoolField::DrainingRanges
    };
    // The name of a parent that is out of scope is no name, and this change does not need it.
    spec.parent = None;
    let mut request = UpdatePoolRequest::new(spec, [field]);
    request.revision = Some(pool.revision.clone());
    Ok((request.into(), command))
}
