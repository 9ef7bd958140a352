//! Who may do what.

mod policy;
mod pools;
mod redact;
mod scope;
mod tls;

use std::{
    convert::Infallible,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::sync::watch;

use self::policy::Policy;
pub use self::{
    policy::Unauthenticated,
    scope::{Denied, Role, Scope},
    tls::{Presented, Tls},
};

const RELOAD_EVERY: Duration = Duration::from_secs(1);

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
    /// The callers, with their tokens or certificate names, and their roles; every TCP caller must then be one
    #[arg(long, env = "CIDRD_ACCESS_FILE", value_name = "FILE")]
    access_file: Option<PathBuf>,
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
    /// When its certificate, or one in its chain, expires.
    expires: Option<SystemTime>,
    policy: watch::Receiver<Option<Arc<Policy>>>,
}

impl Identity {
    /// Resolves when the caller must be authenticated again.
    pub async fn outdated(mut self) {
        let left = self.expires.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            _ = self.policy.changed() => {}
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
        let is_secure = self.tls_cert_file.is_some() && self.access_file.is_some();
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
        self.insecure || (self.tls_cert_file.is_some() && self.access_file.is_some())
    }
}

impl Access {
    pub fn load(flags: &AccessFlags) -> anyhow::Result<Self> {
        let access =
            Self { policy: watch::Sender::new(None), tls: watch::Sender::new(None), flags: flags.clone().into() };
        access.load_tls().and_then(|()| access.load_policy()).map(|()| access)
    }

    pub fn tls(&self) -> Option<Tls> {
        self.tls.borrow().clone()
    }

    pub fn authenticate(&self, peer: &Peer, authorization: Option<&[u8]>) -> Result<Identity, Unauthenticated> {
        let mut policy = self.policy.subscribe();
        let (scope, expires) = match &*policy.borrow_and_update() {
            // A Unix socket is guarded by its file mode. A caller that sends a token there gets that token's scope.
            Some(policy) if !peer.is_unix || authorization.is_some() => {
                policy.identify(peer.certificate.as_ref().zip(self.tls.borrow().as_ref()), authorization)?
            }
            _ => (Scope::unbounded(peer.name.clone()).into(), None),
        };
        Ok(Identity { scope, expires, policy })
    }

    /// A caller that another replica has authenticated.
    pub fn vouched_for(&self, scope: Arc<Scope>) -> Identity {
        Identity { scope, expires: None, policy: self.policy.subscribe() }
    }

    /// Follows the files. One that cannot be used leaves the last good one in force.
    pub async fn keep_current(&self) -> Infallible {
        let flags = &self.flags;
        let paths = [&flags.access_file, &flags.tls_cert_file, &flags.tls_key_file, &flags.tls_client_ca_file];
        let contents = || paths.map(|path| path.as_ref().and_then(|path| fs::read(path).ok()));
        let mut loaded = contents();
        loop {
            tokio::time::sleep(RELOAD_EVERY).await;
            let before = std::mem::replace(&mut loaded, contents());
            let policy = (before[0] != loaded[0]).then(|| ("the access file", self.load_policy()));
            let tls = (before[1..] != loaded[1..]).then(|| ("the TLS files", self.load_tls()));
            for (what, outcome) in policy.into_iter().chain(tls) {
                match outcome {
                    Ok(()) => tracing::info!("reloaded {what}"),
                    Err(error) => tracing::error!("cannot reload {what}, so nothing changes: {error:#}"),
                }
            }
        }
    }

    fn load_policy(&self) -> anyhow::Result<()> {
        let policy = self.flags.access_file.as_deref().map(Policy::read).transpose()?;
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
