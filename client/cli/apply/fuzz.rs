use cidrd::{CreatePoolRequest, PoolSpec, Selector};

use super::declared::Declared;

#[test]
fn fuzz_plan() {
    let merged =
        b"anchors: [&a {kind: addresses, labels: {k: 1}}]\npools:\n- {<<: *a, name: p, ranges: [10.0.0.1-10.0.0.9], \
        exclusions: [10.0.0.2], cooldown: 1h, selector: 'a in (b)', draining_ranges: [10.0.0.8/31]}\n---\nname: x\n";
    crate::fuzzer::run(&[include_bytes!("../../../examples/plan.yaml"), merged], |input| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, input).unwrap();
        let Ok(declared) = Declared::read(file.path(), "default") else { return };
        for ((space, _), pool) in declared.pools {
            pool.value.clone().applied_to(&PoolSpec::default()).ok();
            assert_eq!(CreatePoolRequest::from(pool.value).spec.space, space);
        }
    });
}

/// A pool's selector is stored as text, so that must read back the same.
#[test]
fn fuzz_selector() {
    crate::fuzzer::run(&[b"rack in (a, b),!spot,zone notin (c),example.com/k=v,x!=y,z==,n>1,has"], |input| {
        if let Ok(selector) = String::from_utf8_lossy(input).parse::<Selector>() {
            assert_eq!(selector.to_string().parse().ok(), Some(selector));
        }
    });
}
