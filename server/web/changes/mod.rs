//! The forms. Each is filled in, then tried without effect and shown, and only then made.
//!
//! A form carries the revision of what it was opened on, so one that was filled in on outdated data is refused.
//! `form` has the fields of each kind, and `request` turns them into a request and a `cidrctl` command.

mod form;
mod request;

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::{
    Form,
    extract::{Path, Query},
    response::{IntoResponse, Redirect},
};
use cidrd::{
    Allocation, Cidr, OUT_OF_SCOPE, Outcome, PoolKind, Reason, ReleaseOutcome, Span, proto,
    text::{allocation_change, differences, joined},
    wire::{Decode, Encode, excerpt, listed, required},
};
use http::StatusCode;
use tonic::Code;

use self::{
    form::{Field, Kind, Subject, Values},
    request::Request,
};
use super::{
    links::Links,
    page::{Frame, View, render},
    rows::{EventRow, block, manager_of, manager_of_pool, minute},
    visit::{Visit, decoded},
};
use crate::service::Error;

/// The most pages of history that are read to tell what changed. In a busy pool, grants fill the first ones.
const HISTORY_CALLS: usize = 64;
const EVENTS_SHOWN: usize = 20;

#[derive(Template)]
#[template(path = "change.html")]
struct Page {
    frame: Frame,
    action: String,
    cancel: String,
    warning: String,
    problem: String,
    /// What others have changed since the form was opened.
    events: Vec<EventRow>,
    room: Vec<String>,
    fields: Vec<Field>,
    carried: Vec<(&'static str, String)>,
    preview: Option<Preview>,
    command: String,
}

struct Preview {
    effects: Vec<String>,
    warnings: Vec<String>,
    button: &'static str,
    /// The values as they were tried, with whatever the server chose.
    values: Vec<(&'static str, String)>,
}

struct Change {
    visit: Visit,
    links: Links,
    kind: Kind,
    subject: Subject,
    values: Values,
}

pub async fn start(visit: Visit, Path((space, kind)): Path<(String, String)>, Query(values): Query<Values>) -> View {
    let mut change = Change::read(visit, &space, &kind, values).await?;
    change.values.fill_in(change.kind, &change.subject);
    change.values.mark_as_seen(&change.subject);
    // With nothing to fill in, the form would only be a click in the way.
    if change.kind.fields(&change.values).is_empty() {
        change.try_it().await
    } else {
        change.show(StatusCode::OK, |_| ()).await
    }
}

pub async fn submit(visit: Visit, Path((space, kind)): Path<(String, String)>, Form(values): Form<Values>) -> View {
    let change = Change::read(visit, &space, &kind, values).await?;
    if change.is_outdated() {
        change.refuse_as_outdated().await
    } else if change.values.confirm.is_empty() {
        change.try_it().await
    } else {
        change.make().await
    }
}

impl Change {
    async fn read(visit: Visit, space: &str, kind: &str, values: Values) -> Result<Self, Error> {
        let kind = Kind::parse(kind).ok_or_else(|| Error::without_reason(Code::NotFound, "there is no such form"))?;
        visit.scope.check_role(kind.role())?;
        let subject = match kind {
            Kind::CreatePool => Subject::None,
            Kind::Reserve | Kind::GrowPool | Kind::DrainPool => {
                let request =
                    proto::GetPoolRequest { space: space.into(), name: values.pool.clone(), ..Default::default() };
                let found: proto::GetPoolResponse = visit.call(request).await?;
                Subject::Pool(required("pool", found.pool)?.decode(&found.epoch)?.into())
            }
            _ => match held_by(&visit, space, &values.owner).await? {
                Some(held) => Subject::Allocation(held.into()),
                None if !values.revision.is_empty() => Subject::None,
                None => {
                    return Err(Error::without_reason(
                        Code::NotFound,
                        format!("{:?} holds nothing", excerpt(&values.owner)),
                    ));
                }
            },
        };
        Ok(Self { visit, links: Links::new(space), kind, subject, values })
    }

    fn is_outdated(&self) -> bool {
        let now = self.subject.revision().map(|it| (it.to_string(), it.epoch()));
        self.kind.has_precondition() && now != Some((self.values.revision.clone(), &self.values.epoch))
    }

    async fn send(&self, request: &Request, validate_only: bool) -> Result<Outcome, Error> {
        // Allocate would answer with what such an owner holds, as if it were new.
        if self.kind == Kind::Reserve
            && let Some(held) = held_by(&self.visit, &self.links.space, &self.values.owner).await?
        {
            let taken = format!("{:?} already holds {}; choose another name", held.owner, listed(held.cidrs()));
            return Err(Error::without_reason(Code::AlreadyExists, taken));
        }
        let transaction = proto::TransactRequest { operations: vec![request.operation.encode()], validate_only };
        let reply = self.visit.call::<proto::TransactResponse>(transaction).await;
        let alone = |error: Error| Error { message: error.message.replacen("operation 0: ", "", 1), ..error };
        match Outcome::try_from(required("result", reply.map_err(alone)?.results.pop())?)? {
            Outcome::Release(outcome) if !outcome.is_released() => {
                Err(Error::new(Code::Aborted, Reason::RevisionMismatch, "it has changed", Vec::new()))
            }
            outcome => Ok(outcome),
        }
    }

    async fn try_it(self) -> View {
        let tried = async {
            let outcome =
                self.send(&Request::new(self.kind, &self.links.space, &self.subject, &self.values)?, true).await?;
            // What is then made is what was shown, or nothing.
            let mut values = self.values.clone();
            values.pin(self.kind, &outcome);
            Ok::<_, Error>((
                Request::new(self.kind, &self.links.space, &self.subject, &values)?.command,
                values,
                outcome,
            ))
        };
        let (command, values, outcome) = match tried.await {
            Ok(tried) => tried,
            Err(error) => return self.refuse(error).await,
        };
        let warnings = if let Outcome::CreatePool(it) | Outcome::UpdatePool(it) = &outcome {
            it.warnings.clone()
        } else {
            Vec::new()
        };
        let preview =
            Preview { effects: self.effects(&outcome), warnings, button: self.kind.button(), values: values.all() };
        self.show(StatusCode::OK, |page| (page.preview, page.command) = (Some(preview), command)).await
    }

    async fn make(self) -> View {
        let made =
            async { self.send(&Request::new(self.kind, &self.links.space, &self.subject, &self.values)?, false).await };
        let next = match made.await {
            Ok(Outcome::Allocate(held) | Outcome::UpdateAllocation(held) | Outcome::Transfer(held)) => {
                self.links.owner(&held.owner)
            }
            Ok(Outcome::CreatePool(saved) | Outcome::UpdatePool(saved)) => self.links.pool(&saved.pool.spec.name),
            Ok(_) => {
                let block = if let Subject::Allocation(held) = &self.subject { held.blocks.first() } else { None };
                let pool = block.and_then(|block| block.pool.as_deref()).filter(|&pool| pool != OUT_OF_SCOPE);
                pool.map_or_else(|| self.links.plan(), |pool| self.links.pool(pool))
            }
            Err(error) => return self.refuse(error).await,
        };
        Ok(Redirect::to(&next).into_response())
    }

    fn effects(&self, outcome: &Outcome) -> Vec<String> {
        let blocks = |held: &Allocation| listed(held.cidrs().map(block));
        let until = |held: &Allocation| {
            held.expiry.map_or("It never expires.".into(), |it| format!("It expires at {} UTC.", minute(it.time)))
        };
        let or_nothing = |all: Vec<String>| if all.is_empty() { vec!["Nothing changes.".into()] } else { all };
        let effects = match (outcome, &self.subject) {
            (Outcome::Allocate(held), _) => vec![format!("{} gets {}.", held.owner, blocks(held)), until(held)],
            (Outcome::Transfer(held), _) => {
                vec![
                    format!("{} gets {}, and {} holds nothing.", held.owner, blocks(held), self.values.owner),
                    until(held),
                ]
            }
            (Outcome::Release(ReleaseOutcome::Released(held)), _) => {
                vec![format!(
                    "{} is freed, and can then be given to anyone. Make sure that nothing uses it.",
                    blocks(held)
                )]
            }
            (Outcome::UpdateAllocation(after), Subject::Allocation(before)) => {
                or_nothing(allocation_change(before, after))
            }
            (Outcome::UpdatePool(after), Subject::Pool(before)) => {
                or_nothing(differences(&before.spec, &after.pool.spec))
            }
            (Outcome::CreatePool(saved), _) => {
                let spec = &saved.pool.spec;
                vec![format!("Pool {} is created, and grants {} from {}.", spec.name, spec.kind, joined(&spec.ranges))]
            }
            _ => Vec::new(),
        };
        effects.into_iter().map(|effect| effect.replace(" -> ", " → ")).collect()
    }

    async fn refuse(self, error: Error) -> View {
        if error.is(Reason::RevisionMismatch) {
            let Self { visit, links, kind, values, .. } = self;
            return Self::read(visit, &links.space, kind.path(), values).await?.refuse_as_outdated().await;
        }
        self.show(error.for_http().1, |page| page.problem = error.message).await
    }

    /// Shows what has changed, and the form for what there is now.
    async fn refuse_as_outdated(mut self) -> View {
        let seen =
            self.values.seen.parse().ok().and_then(|it| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(it)));
        let mut request = proto::ListHistoryRequest { space: self.links.space.clone(), ..Default::default() };
        // The leader's clock may be behind this one.
        request.start_time = seen.and_then(|seen| seen.checked_sub(Duration::from_secs(60))).map(Into::into);
        let is_pool = matches!(self.subject, Subject::Pool(_));
        *if is_pool { &mut request.pool } else { &mut request.owner } =
            if is_pool { &self.values.pool } else { &self.values.owner }.clone();
        let (mut newer, after) = (Vec::new(), self.values.revision.parse().unwrap_or(0));
        for _ in 0..HISTORY_CALLS {
            let found = self.visit.call::<proto::ListHistoryResponse>(request.clone()).await.unwrap_or_default();
            let events = decoded(found.events, &found.epoch)?.into_iter();
            newer.extend(events.filter(|event| event.revision.number() > after && event.pool.is_some() == is_pool));
            newer.drain(..newer.len().saturating_sub(EVENTS_SHOWN));
            request.page_token = found.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        let events = newer.iter().rev().map(|event| EventRow::new(&self.links, event)).collect();
        // The labels that were typed would undo the other change, unseen.
        self.values.fill_in(self.kind, &self.subject);
        self.values.mark_as_seen(&self.subject);
        let problem = "Someone else changed this after you opened the form, so nothing was done.";
        self.show(StatusCode::CONFLICT, |page| (page.problem, page.events) = (problem.into(), events)).await
    }

    async fn show(&self, status: StatusCode, adjust: impl FnOnce(&mut Page)) -> View {
        let Self { visit, links, kind, subject, values } = self;
        let (cancel, manager) = match subject {
            Subject::Pool(pool) => {
                (links.pool(&pool.spec.name), manager_of_pool(&pool.spec).filter(|_| *kind != Kind::Reserve))
            }
            Subject::Allocation(held) => (links.owner(&held.owner), manager_of(held)),
            Subject::None => (links.plan(), None),
        };
        let is_gone = kind.has_precondition() && matches!(subject, Subject::None);
        let mut page = Page {
            frame: visit.frame(kind.title(values), &links.space).await?,
            action: if is_gone { String::new() } else { links.view(&format!("change/{}", kind.path()), &[]) },
            cancel,
            warning: manager.map(|it| it.warning).unwrap_or_default(),
            problem: String::new(),
            events: Vec::new(),
            room: if *kind == Kind::Reserve { self.room().await? } else { Vec::new() },
            fields: kind.fields(values),
            carried: values.carried(*kind),
            preview: None,
            command: request::outline(*kind, &links.space, subject, values),
        };
        adjust(&mut page);
        Ok(render(status, &page))
    }

    /// The first free blocks of the pool.
    async fn room(&self) -> Result<Vec<String>, Error> {
        let (space, pool) = (self.links.space.clone(), self.values.pool.clone());
        let request = proto::ListFreeBlocksRequest { space, pool, page_size: 12, ..Default::default() };
        let found: proto::ListFreeBlocksResponse = self.visit.call(request).await?;
        let blocks = Vec::from_iter(decoded(found.blocks, &found.epoch)?.iter().map(|free| free.cidr));
        // A pool of addresses grants no /29.
        let grants_addresses = matches!(&self.subject, Subject::Pool(pool) if pool.spec.kind == PoolKind::Addresses);
        let span = |run: &[Cidr]| Span::new(run.first()?.address(), run.last()?.last_address()).ok();
        Ok(match grants_addresses {
            true => blocks.chunk_by(|&a, &b| a.is_followed_by(b)).filter_map(span).map(|it| it.to_string()).collect(),
            false => blocks.into_iter().map(block).collect(),
        })
    }
}

async fn held_by(visit: &Visit, space: &str, owner: &str) -> Result<Option<Allocation>, Error> {
    match visit.call(proto::GetAllocationRequest { space: space.into(), owner: owner.into() }).await {
        Ok(proto::GetAllocationResponse { allocation, epoch }) => Ok(decoded(allocation, &epoch)?.pop()),
        Err(error) if error.is(Reason::AllocationNotFound) => Ok(None),
        Err(error) => Err(error),
    }
}
