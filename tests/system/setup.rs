//! What a run is given: its programs, its credentials and the address plan.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::{
    program::Program,
    support::{
        CIDRD,
        pki::Authority,
        signer::{DAEMON, Signer, now},
    },
};

const AGENT: &str = "system:serviceaccount:kube-system:cidrd-agent";

/// So small that addresses are used again all the time, and just large enough for the whole load at once.
pub const POOLS: [&str; 4] = [
    "pods 10.0.0.0/25 fd00::/60 --ipv4-prefix-length 29",
    "lan 10.1.0.0/28 10.1.1.0/28 fd01::/123 --kind addresses --gateway 10.1.0.1,10.1.1.1 --strategy pack",
    "blocks 10.3.0.0/26 10.3.1.0/28 --ipv4-prefix-length 29 --strategy pack",
    "bridged 10.2.0.0/28 --kind addresses --space lab",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Store {
    Sled,
    Etcd,
}

pub struct Setup {
    pub name: String,
    pub seed: u64,
    pub store: Store,
    pub clusters: &'static [&'static str],
    /// The folder with the programs that the run starts with.
    pub programs: String,
    /// Empty for none.
    pub bug: &'static str,
    /// Then it uses only what the first release has: no daemon, no claims, no expiry and no tokens that are signed.
    pub is_upgrade: bool,
    pub files: Authority,
    signer: Signer,
}

pub fn current_programs() -> String {
    std::env::var("CIDRD_FAULT_PROGRAMS").unwrap_or(CIDRD.strip_suffix("/cidrd").unwrap().into())
}

impl Setup {
    pub fn new(name: &str, store: Store) -> Self {
        let seed = crate::setting("CIDRD_FAULT_SEED", 1);
        Self {
            name: format!("{name}-seed-{seed}"),
            seed,
            store,
            clusters: &["east", "west"],
            programs: current_programs(),
            bug: "",
            is_upgrade: false,
            files: Authority::new(),
            signer: Signer::new(),
        }
    }

    /// It has the oracle's history and every program's log, and outlives a run that fails.
    pub fn logs(&self) -> PathBuf {
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(&self.name)
    }

    pub fn program(&self, name: &str) -> Program {
        Program::new(self.logs().join(format!("{name}.log")))
    }

    pub fn write_files(&self) {
        fs::remove_dir_all(self.logs()).ok();
        fs::create_dir_all(self.logs()).unwrap();
        self.files.issue("cidrd");
        let with_token = |name: &str, mut caller: Value| {
            let token = format!("the-long-token-of-{name}");
            self.files.write(name, &token);
            (caller["name"], caller["token"]) = (name.into(), token.into());
            caller
        };
        let mut callers = vec![
            with_token("root", json!({"role": "admin"})),
            with_token("team", json!({"role": "admin", "pools": ["team-*", "lan"]})),
            with_token(
                "cni",
                json!({"role": "allocator", "pools": ["lan", "blocks", "bridged"], "owner_prefix": "cni"}),
            ),
            with_token("cni-reader", json!({"role": "reader", "pools": ["pods"], "owner_prefix": "node/"})),
        ];
        if self.is_upgrade {
            callers.push(with_token("agent", json!({"role": "allocator", "pools": ["pods"], "owner_prefix": "node/"})));
            return drop(self.files.write("access.yaml", &json!({"callers": callers}).to_string()));
        }
        callers[2]["adopt_outside_pools"] = false.into();
        let (keys, mut issuers) = (self.files.write("keys", &Signer::keys(&[&self.signer])), Vec::new());
        for name in self.clusters {
            issuers.push(json!({"name": name, "audience": name, "keys_file": keys}));
            let caller = |role, subject| json!({"name": role, "role": role, "issuer": name, "subject": subject, "cluster": name});
            let mut host = caller("host", DAEMON);
            host["pools"] = json!(["lan", "blocks", "bridged"]);
            callers.extend([host, caller("admin", AGENT)]);
        }
        self.files.write("access.yaml", &json!({"issuers": issuers, "callers": callers}).to_string());
    }

    /// Of a Node's daemon, or else of the cluster's agent. One that is good outlasts any jump of the clock.
    pub fn token(&self, cluster: &str, node: Option<&str>, has_expired: bool) -> String {
        if self.is_upgrade {
            return fs::read_to_string(self.files.path("agent")).unwrap();
        }
        let year = 365 * 86_400;
        self.signer.token(json!({
            "aud": [cluster], "sub": node.map_or(AGENT, |_| DAEMON), "exp": if has_expired { now() - year } else { now() + year },
            "kubernetes.io": node.map(|name| json!({"node": {"name": name}})),
        }))
    }
}
