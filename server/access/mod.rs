//! Who may do what.

mod policy;
mod scope;
mod tls;

use std::{convert::Infallible, fs, path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::watch;

use self::policy::Policy;
pub use self::{
    policy::Unknown,
    scope::{Denied, Role, Scope},
    tls::{Presented, Tls},
};
use crate::connection::Peer;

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

/// What the files say now.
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

    /// Signals each change of the callers.
    pub fn changes(&self) -> watch::Receiver<Option<Arc<Policy>>> {
        self.policy.subscribe()
    }

    pub fn authenticate(&self, peer: &Peer, authorization: Option<&[u8]>) -> Result<Arc<Scope>, Unknown> {
        match &*self.policy.borrow() {
            // A socket's file mode is its guard. Whoever sends a token there asks to be held to it.
            Some(policy) if !peer.is_unix || authorization.is_some() => {
                policy.identify(peer.certificate.as_ref().zip(self.tls.borrow().as_ref()), authorization)
            }
            _ => Ok(Scope::unbounded(peer.name.clone()).into()),
        }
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

pub type PolicyChanges = watch::Receiver<Option<Arc<Policy>>>;
