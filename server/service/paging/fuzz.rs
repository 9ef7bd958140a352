use std::{sync::LazyLock, time::SystemTime};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use cidrd::{AllocateRequest, AllocationQuery, Filter, PoolSpec, Revision, wire::given};

use super::{Pager, Position};
use crate::ledger::{Call, Facts, Ledger, Place, PoolQuery};

static LEDGER: LazyLock<Ledger> = LazyLock::new(|| {
    let mut ledger = Ledger::new(Facts { revision: Revision::new("epoch", 0), ..Facts::default() });
    let call = Call { now: SystemTime::UNIX_EPOCH, caller: String::new() };
    let ranges = ["10.0.0.0/16", "fd00::/48"].map(|range| range.parse().unwrap());
    ledger.create_pool(&call, PoolSpec::new("pool", ranges).into()).unwrap();
    for owner in ["a", "b", "c"] {
        ledger.allocate(&call, &AllocateRequest::new(owner).pool("pool"), &|_| true).unwrap();
    }
    ledger
});

#[test]
fn fuzz_page_token() {
    let position = Position { key: ("default".into(), "a".into()), ..Position::at("10.0.1.0/24".parse().unwrap(), "") };
    let sample = Pager::new(1, "", &()).unwrap().token(&Revision::new("epoch", 3), position);
    crate::fuzzer::run(&[&URL_SAFE_NO_PAD.decode(sample).unwrap()], |input| {
        Pager::new(1, &String::from_utf8_lossy(input), &()).ok();
        let Ok(Pager { revision: Some(revision), start, .. }) = Pager::new(1, &URL_SAFE_NO_PAD.encode(input), &())
        else {
            return;
        };
        // Whatever a token says, a list has no more than there is.
        let filter = Filter::space("default");
        let mut snapshot = LEDGER.snapshot_for(&filter);
        if snapshot.rewind(&revision, &filter).is_ok() {
            assert!(snapshot.matching(&filter, &start.key).count() <= 3);
        }
        let place = start.block.map(|block| Place { block, owner: given(&start.key.1) });
        let (mut stretch, query) = (LEDGER.stretch(&filter, place, 128), AllocationQuery::from(filter.clone()));
        assert!(stretch.at(&revision, &query).map_or(0, Iterator::count) <= 3);
        let pools = LEDGER.pools_at(&PoolQuery { filter, parent: None }, |_| true, &revision, &start.key, 10);
        assert!(pools.map_or(0, |page| page.pools.len()) <= 1);
    });
}
