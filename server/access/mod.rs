//! Who may do what.

mod caller;
mod host;
mod issuers;
mod policy;
mod pools;
mod redact;
mod scope;
mod tls;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    fs,
    future::pending,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{sync::watch, time::timeout};

pub use self::{
    issuers::{Attempt, Provider},
    policy::Unauthenticated,
    scope::{Denied, Role, Scope},
    tls::{Presented, Tls},
};
use self::{
    issuers::{BadToken, KeySet, Keys},
    policy::{Policy, Recognised},
};

const RELOAD_EVERY: Duration = Duration::from_secs(1);
/// How long a token with an unknown key waits for the issuers to be asked again.
const NEW_KEY_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// Serve TLS on every TCP address, with this certificate chain
    #[arg(long, env = "CIDRD_TLS_CERT_FILE", value_name = "FILE", requires = "tls_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "CIDRD_TLS_KEY_FILE", value_name = "FILE", requires = "tls_cert_file")]
    tls_key_file: Option<PathBuf>,
    /// The authorities that may sign client certificates
    #[arg(long, env = "CIDRD_TLS_CLIENT_CA_FILE", value_name = "FILE", requires_all = ["tls_cert_file", "access_file"])]
    tls_client_ca_file: Option<PathBuf>,
    /// The callers, with their tokens or certificate names, and their roles; every TCP caller must then be one. Repeatable
    #[arg(long, env = "CIDRD_ACCESS_FILE", value_name = "FILE")]
    access_file: Vec<PathBuf>,
    /// Where to keep the token issuers' public keys, for a start while one is away [default: in --data-dir, if that is used]
    #[arg(long, env = "CIDRD_ISSUER_KEYS_DIR", value_name = "DIR", requires = "access_file")]
    issuer_keys_dir: Option<PathBuf>,
    /// Serve other hosts without TLS, or without authentication
    #[arg(long, env = "CIDRD_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
}

/// The other end of a connection.
#[derive(Debug, Default)]
pub struct Peer {
    /// What history records if the caller has no other name.
    pub name: String,
    pub is_unix: bool,
    pub certificate: Option<Presented>,
}

/// An authenticated caller.
pub struct Identity {
    pub scope: Arc<Scope>,
    /// When its token or its certificate, or one in its chain, expires.
    expires: Option<SystemTime>,
    keys: Option<watch::Receiver<Arc<KeySet>>>,
    policy: watch::Receiver<Option<Arc<Policy>>>,
}

impl Identity {
    /// Resolves when the caller must be authenticated again.
    pub async fn outdated(mut self) {
        let left = self.expires.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            _ = self.policy.changed() => {}
            Some(_) = async { Some(self.keys.as_mut()?.changed().await) } => {}
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some() => {}
        }
    }
}

/// The access file and the TLS files, as last loaded.
#[derive(Clone)]
pub struct Access {
    policy: watch::Sender<Option<Arc<Policy>>>,
    tls: watch::Sender<Option<Tls>>,
    flags: Arc<AccessFlags>,
}

impl AccessFlags {
    #[cfg(feature = "etcd")]
    pub fn has_tls(&self) -> bool {
        self.tls_cert_file.is_some()
    }

    /// The flags that are given, and have no effect on these listeners.
    pub fn warnings(&self, has_tcp: bool, is_local: bool) -> impl Iterator<Item = &'static str> {
        let is_secure = self.tls_cert_file.is_some() && !self.access_file.is_empty();
        let warnings = [
            (
                self.tls_cert_file.is_some() && !has_tcp,
                "the TLS flags have no effect, since --listen has no TCP address",
            ),
            (self.insecure && is_local, "--insecure has no effect, since --listen has only local addresses"),
            (self.insecure && !is_local && is_secure, "--insecure has no effect: TLS and the access file still apply"),
        ];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
    }

    pub fn allows_other_hosts(&self) -> bool {
        self.insecure || (self.tls_cert_file.is_some() && !self.access_file.is_empty())
    }
}

impl Access {
    /// `data_dir` is `None` for a store in etcd.
    pub fn load(flags: &AccessFlags, data_dir: Option<&PathBuf>) -> anyhow::Result<Self> {
        let issuer_keys_dir = flags.issuer_keys_dir.clone().or(data_dir.map(|folder| folder.join("issuer-keys")));
        let flags = AccessFlags { issuer_keys_dir, ..flags.clone() }.into();
        let access = Self { policy: watch::Sender::new(None), tls: watch::Sender::new(None), flags };
        access.load_tls().and_then(|()| access.load_policy()).map(|()| access)
    }

    pub fn tls(&self) -> Option<Tls> {
        self.tls.borrow().clone()
    }

    pub async fn authenticate(&self, peer: &Peer, authorization: Option<&[u8]>) -> Result<Identity, Unauthenticated> {
        let identify = || self.identify(peer, authorization);
        match identify() {
            Err(Unauthenticated::Signed(BadToken::UnknownKey)) => {}
            outcome => return outcome,
        }
        // Its issuer may have begun to sign with a new key. One that is away must not hold up the others.
        let policy = self.policy.borrow().clone();
        let issuers = policy.iter().flat_map(|policy| &policy.issuers);
        let mut asked = FuturesUnordered::from_iter(issuers.map(|issuer| issuer.keys.refresh()));
        timeout(NEW_KEY_PATIENCE, async { while asked.next().await.is_some() && identify().is_err() {} }).await.ok();
        identify()
    }

    fn identify(&self, peer: &Peer, authorization: Option<&[u8]>) -> Result<Identity, Unauthenticated> {
        let mut policy = self.policy.subscribe();
        let Recognised { scope, expires, keys } = match &*policy.borrow_and_update() {
            // A Unix socket is guarded by its file mode. A caller that sends a token there gets that token's scope.
            Some(policy) if !peer.is_unix || authorization.is_some() => {
                policy.identify(peer.certificate.as_ref().zip(self.tls.borrow().as_ref()), authorization)?
            }
            _ => Arc::new(Scope::unbounded(peer.name.clone())).into(),
        };
        Ok(Identity { scope, expires, keys, policy })
    }

    /// Whether there is an access file.
    pub fn has_callers(&self) -> bool {
        self.policy.borrow().is_some()
    }

    /// The issuers that people sign in with, by name.
    pub fn providers(&self) -> Vec<(String, Provider)> {
        let policy = self.policy.borrow();
        let issuers = policy.iter().flat_map(|policy| &policy.issuers);
        issuers.filter_map(|issuer| Some((issuer.name.clone(), issuer.provider.clone()?))).collect()
    }

    /// A caller that another replica has authenticated.
    pub fn vouched_for(&self, scope: Arc<Scope>) -> Identity {
        Identity { scope, expires: None, keys: None, policy: self.policy.subscribe() }
    }

    /// The clusters that have hosts with such a scope.
    pub fn host_clusters(&self, is_wanted: impl Fn(&Scope) -> bool) -> BTreeSet<String> {
        let policy = self.policy.borrow();
        let scopes = policy.iter().flat_map(|policy| policy.host_scopes());
        scopes.filter(|scope| is_wanted(scope)).filter_map(|scope| scope.cluster.clone()).collect()
    }

    pub async fn keep_current(&self) -> Infallible {
        tokio::select! {
            never = self.follow_files() => never,
            never = self.follow_issuers() => never,
        }
    }

    async fn follow_issuers(&self) -> Infallible {
        let mut policies = self.policy.subscribe();
        loop {
            let policy = policies.borrow_and_update().clone();
            let issuers = policy.iter().flat_map(|policy| &policy.issuers);
            let follow = async {
                join_all(issuers.map(|issuer| issuer.keys.keep_current(&issuer.name))).await;
                pending().await
            };
            tokio::select! {
                never = follow => return never,
                _ = policies.changed() => {}
            }
        }
    }

    /// A file that cannot be used leaves the last good one in force.
    async fn follow_files(&self) -> Infallible {
        let flags = &self.flags;
        let tls = [&flags.tls_cert_file, &flags.tls_key_file, &flags.tls_client_ca_file];
        let paths = [Vec::from_iter(&flags.access_file), tls.into_iter().flatten().collect()];
        let contents = || paths.each_ref().map(|paths| Vec::from_iter(paths.iter().map(|path| fs::read(path).ok())));
        let mut loaded = contents();
        loop {
            tokio::time::sleep(RELOAD_EVERY).await;
            let before = std::mem::replace(&mut loaded, contents());
            let policy = (before[0] != loaded[0]).then(|| ("the access file", self.load_policy()));
            let tls = (before[1] != loaded[1]).then(|| ("the TLS files", self.load_tls()));
            for (what, outcome) in policy.into_iter().chain(tls) {
                match outcome {
                    Ok(()) => tracing::info!("reloaded {what}"),
                    Err(error) => tracing::error!("cannot reload {what}, so nothing changes: {error:#}"),
                }
            }
        }
    }

    fn load_policy(&self) -> anyhow::Result<()> {
        let (paths, former) = (&self.flags.access_file, self.policy.borrow().clone());
        // An issuer that stays keeps its keys, since it may be away just now.
        let keys_for = |name: &str, source| {
            let mut issuers = former.iter().flat_map(|policy| &policy.issuers);
            let same = issuers.find(|issuer| issuer.name == name && issuer.keys.source == source);
            same.map_or_else(
                || Keys::new(name, source, self.flags.issuer_keys_dir.as_deref()).into(),
                |it| it.keys.clone(),
            )
        };
        let policy = (!paths.is_empty()).then(|| Policy::read(paths, keys_for)).transpose()?;
        for warning in policy.iter().flat_map(|policy| policy.warnings(self.flags.tls_client_ca_file.is_some())) {
            tracing::warn!("in the access file, {warning}");
        }
        self.policy.send_replace(policy.map(Arc::new));
        Ok(())
    }

    fn load_tls(&self) -> anyhow::Result<()> {
        if let (Some(certificate), Some(key)) = (&self.flags.tls_cert_file, &self.flags.tls_key_file) {
            self.tls.send_replace(Some(Tls::load(certificate, key, self.flags.tls_client_ca_file.as_deref())?));
            // Who is trusted may have changed.
            self.policy.send_modify(|_| {});
        }
        Ok(())
    }
}
