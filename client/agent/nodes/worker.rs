//! Runs passes side by side: decide, make the call, learn from the reply, and decide again.
//!
//! The worker owns the state. A call in flight has no access to it, so each decision sees one consistent state.

use std::{future::ready, pin::pin};

use cidrd::AllocateRequest;
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};

use super::{
    calls::Clients,
    decide::{
        action::{Action, CallError, Reply},
        pass::{Goal, Pass},
        reconcile::{Decision, Outcome, decide_and_claim},
    },
    inputs::Inputs,
    model::state::State,
    report,
};
use crate::kube::events::Recorder;

pub struct Worker<'a> {
    pub state: State,
    pub inputs: Inputs<'a>,
    pub clients: Clients<'a>,
    pub events: &'a Recorder,
    running: FuturesUnordered<LocalBoxFuture<'a, (Pass, Progress)>>,
    /// The grants that passes have asked for since the last step, which sends them together.
    unsent: Vec<(Pass, AllocateRequest)>,
}

enum Progress {
    Called(Box<Action>, Box<Result<Reply, CallError>>),
    Finished(Outcome),
}

impl<'a> Worker<'a> {
    pub fn new(state: State, inputs: Inputs<'a>, clients: Clients<'a>, events: &'a Recorder) -> Self {
        Self { state, inputs, clients, events, running: FuturesUnordered::new(), unsent: Vec::new() }
    }

    pub fn start(&mut self, name: String, goal: Goal) {
        let pass = Pass::new(&mut self.state, name, goal);
        self.advance(pass);
    }

    /// The number of passes that are running.
    pub fn running(&self) -> usize {
        self.running.len() + self.unsent.len()
    }

    /// Drops every pass. A call that was sent may still take effect, which later passes allow for.
    pub fn cancel_all(&mut self) {
        self.running.clear();
        self.unsent.clear();
    }

    /// Waits for one input or one reply, and returns a pass if that has finished. It is safe to cancel.
    pub async fn step(&mut self) -> Option<(Pass, Outcome)> {
        if !self.unsent.is_empty() {
            self.send_grants();
        }
        let (mut pass, progress) = tokio::select! {
            () = self.inputs.update(&mut self.state) => return None,
            Some(next) = self.running.next() => next,
        };
        match progress {
            Progress::Finished(outcome) => Some((pass, outcome)),
            Progress::Called(action, result) => {
                if let Ok(reply) = &*result {
                    report::call(&self.state, self.events, &pass, &action, reply);
                }
                pass.learn(&mut self.state, *action, *result);
                self.advance(pass);
                None
            }
        }
    }

    /// Waits for something else, and keeps the state current meanwhile.
    pub async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                () = self.inputs.update(&mut self.state) => {}
            }
        }
    }

    fn advance(&mut self, pass: Pass) {
        let action = match decide_and_claim(&mut self.state, &pass) {
            Decision::Finish(outcome) => {
                return self.running.push(ready((pass, Progress::Finished(outcome))).boxed_local());
            }
            Decision::Call(action) => action,
        };
        if let Action::Allocate(request) = *action {
            return self.unsent.push((pass, request));
        }
        let clients = self.clients;
        let call = async move {
            let result = clients.call(&action).await;
            (pass, Progress::Called(action, result.into()))
        };
        self.running.push(call.boxed_local());
    }

    fn send_grants(&mut self) {
        let (passes, requests): (Vec<_>, Vec<_>) = self.unsent.drain(..).unzip();
        for (pass, call) in passes.into_iter().zip(self.clients.allocate_each(requests)) {
            self.running.push(
                call.map(|(action, result)| (pass, Progress::Called(action.into(), result.into()))).boxed_local(),
            );
        }
    }
}
