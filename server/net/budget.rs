//! A bound on the memory that slow callers can make the server hold.
//!
//! Each connection has an account of its open calls, its requests that have not arrived whole, and the replies that
//! it has not read. HTTP/2 offers no way to take back a reply that is queued, so when the sum passes the budget, the
//! connection that holds the most is closed. Callers that keep up hold little, and go on.

use std::sync::{
    Arc, Mutex, PoisonError, Weak,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use futures::task::AtomicWaker;

const BUDGET_BYTES: usize = 128 << 20;

pub struct Budget {
    limit: usize,
    total: AtomicUsize,
    accounts: Mutex<Vec<Weak<Account>>>,
}

pub struct Account {
    budget: Arc<Budget>,
    caller: String,
    held: AtomicUsize,
    is_closed: AtomicBool,
    /// The connection's task, which may be waiting on a socket that never moves.
    pub on_close: AtomicWaker,
}

/// Bytes that are charged to an account until this is dropped.
pub struct Hold {
    account: Arc<Account>,
    bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { limit: BUDGET_BYTES, total: AtomicUsize::new(0), accounts: Mutex::default() }
    }
}

impl Budget {
    pub fn open_account(self: &Arc<Self>, caller: String) -> Arc<Account> {
        let (held, is_closed, on_close) = Default::default();
        let account = Arc::new(Account { budget: self.clone(), caller, held, is_closed, on_close });
        let mut accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        if accounts.len() == accounts.capacity() {
            accounts.retain(|account| account.strong_count() > 0);
        }
        accounts.push(Arc::downgrade(&account));
        account
    }

    /// What a closed connection holds is about to be freed, so it does not count.
    fn close_the_largest(&self) {
        let accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        let open = || accounts.iter().filter_map(Weak::upgrade).filter(|account| !account.is_closed());
        while open().map(|account| account.held.load(Relaxed)).sum::<usize>() > self.limit
            && let Some(largest) = open().max_by_key(|account| account.held.load(Relaxed))
        {
            let (caller, bytes) = (&largest.caller, largest.held.load(Relaxed));
            tracing::warn!(caller, bytes, "closing a connection that holds too much memory in slow or unread calls");
            largest.is_closed.store(true, Relaxed);
            largest.on_close.wake();
        }
    }
}

impl Account {
    pub fn hold(self: &Arc<Self>, bytes: usize) -> Hold {
        self.held.fetch_add(bytes, Relaxed);
        if self.budget.total.fetch_add(bytes, Relaxed) + bytes > self.budget.limit {
            self.budget.close_the_largest();
        }
        Hold { account: self.clone(), bytes }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.account.held.fetch_sub(self.bytes, Relaxed);
        self.account.budget.total.fetch_sub(self.bytes, Relaxed);
    }
}

#[test]
fn past_the_budget_only_the_connection_that_holds_the_most_is_closed() {
    let budget = Arc::new(Budget { limit: 100, ..Budget::default() });
    let [quick, slow, slower] = [(); 3].map(|()| budget.open_account(String::new()));
    let closed = || [&quick, &slow, &slower].map(|account| account.is_closed());
    drop(quick.hold(90));
    let _unread = (slow.hold(40), slower.hold(55));
    assert_eq!(closed(), [false; 3]);
    let _calls = (quick.hold(10), quick.hold(10));
    assert_eq!(closed(), [false, false, true]);
}
