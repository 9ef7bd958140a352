//! One of several servers on one etcd. It leads, or forwards to the one that does.
//!
//! Nothing here is needed for safety: that is the fence in each of the store's transactions. The lease
//! only decides when another replica may take over.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use cidrd::{Credentials, Endpoint};
use tracing::{info, warn};

use super::{
    election::{Election, Outcome},
    flags::EtcdFlags,
    leader::Leader,
    role::{Leadership, RemoteLeader, ReplicaRole, TermSecret},
};
use crate::{
    address::Address,
    store::{
        StoreError,
        etcd::{Etcd, EtcdStore, Keys, Login},
    },
};

/// After a failure. It also gives the other replicas the first try.
const PAUSE: Duration = Duration::from_millis(200);

pub struct Replica {
    election: Election,
    advertise: Option<String>,
    has_tls: bool,
    leader_credentials: Arc<Credentials>,
    /// Announcing a role ends every watch and writes to the log, so the same one is not announced twice.
    announced: Option<Announced>,
}

#[derive(PartialEq)]
enum Announced {
    Unavailable(String),
    Follower(TermSecret),
}

impl Replica {
    pub fn new(endpoints: &Endpoint, flags: &EtcdFlags, has_tls: bool) -> anyhow::Result<Self> {
        let mut credentials = Credentials::default();
        credentials.ca_file.clone_from(&flags.etcd_ca_file);
        credentials.cert_file.clone_from(&flags.etcd_cert_file);
        credentials.key_file.clone_from(&flags.etcd_key_file);
        credentials.check(endpoints)?;
        let login = flags.etcd_user.clone().zip(flags.etcd_password_file.clone());
        let login = login.map(|(user, password_file)| Login { user, password_file });
        login.as_ref().map(Login::password).transpose()?;
        let etcd = Etcd::new(endpoints, credentials, login, flags.etcd_lease);

        let mut leader_credentials = Credentials::default();
        leader_credentials.ca_file.clone_from(&flags.replica_ca_file);
        leader_credentials.server_name.clone_from(&flags.replica_server_name);
        Ok(Self {
            election: Election::new(etcd, Keys::under(&flags.etcd_prefix), flags.etcd_lease),
            advertise: flags.advertise.clone(),
            has_tls,
            leader_credentials: leader_credentials.into(),
            announced: None,
        })
    }

    /// Returns only if the store cannot be served by any replica of this version.
    pub async fn serve(&mut self, mut leader: Leader<'_>, listening: &[Address]) -> anyhow::Result<Infallible> {
        let address = advertised(self.advertise.as_deref(), listening, self.has_tls)?;
        self.leader_credentials.check(&address)?;
        self.leader_credentials.warning(&address).iter().for_each(|warning| warn!("--replica-server-name: {warning}"));
        let leadership = leader.leadership;
        loop {
            let failure = match self.election.campaign(&address).await {
                Ok(Outcome::Following(record)) => {
                    match record.address.parse() {
                        Ok(leader) if leader != address => self.follow(leadership, leader, record.secret()),
                        _ => {
                            self.refuse_calls(leadership, format!("waiting for the lease of {} to end", record.address))
                        }
                    }
                    self.election.wait_for_change().await;
                    continue;
                }
                Ok(Outcome::Leading { term, secret }) => {
                    info!(term, "leading");
                    self.announced = None;
                    leadership.set(ReplicaRole::Unavailable("the leader is loading the store".into()));
                    let (etcd, keys) = (self.election.etcd.clone(), self.election.keys.clone());
                    tokio::select! {
                        Err(failure) = leader.serve(move || EtcdStore::open(etcd, keys, term), Some(secret)) => failure,
                        failure = self.election.keep_lease() => failure.into(),
                    }
                }
                Err(failure) => failure.into(),
            };
            // A commit of unknown outcome may land later, but not under a new term. So memory is dropped,
            // and the store is read again only once this term is over.
            let StoreError::Etcd(failure) = failure else { return Err(failure.into()) };
            self.refuse_calls(leadership, failure.to_string());
            self.election.resign().await.ok();
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Lets a successor start at once. If that fails, it waits for the lease to run out.
    pub async fn leave(&mut self) {
        if !matches!(tokio::time::timeout(Duration::from_secs(2), self.election.resign()).await, Ok(Ok(()))) {
            warn!("could not give up the lease");
        }
    }

    fn follow(&mut self, leadership: &Leadership, address: Endpoint, secret: TermSecret) {
        if self.announced.replace(Announced::Follower(secret.clone())) != self.announced {
            let leader = RemoteLeader::new(address.clone(), secret, &self.leader_credentials);
            leadership.set(ReplicaRole::Follower(leader.into()));
            info!(leader = %address, "serving, through the leader");
        }
    }

    fn refuse_calls(&mut self, leadership: &Leadership, why: String) {
        if self.announced.replace(Announced::Unavailable(why.clone())) != self.announced {
            warn!("refusing calls: {why}");
            leadership.set(ReplicaRole::Unavailable(why.into()));
        }
    }
}

/// Where other replicas reach this one. Whatever `--advertise` leaves out is that of the first TCP address.
fn advertised(given: Option<&str>, listening: &[Address], has_tls: bool) -> anyhow::Result<Endpoint> {
    let tcp = listening.iter().find_map(|address| if let Address::Tcp(tcp) = address { Some(*tcp) } else { None });
    let scheme = if has_tls { "https" } else { "http" };
    let text = match (given.map(str::trim), tcp, listening.first()) {
        (Some(url), ..) if url.contains("://") || url.starts_with("unix:") => url.to_owned(),
        (Some(host), Some(tcp), _) => match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => format!("{scheme}://{}", std::net::SocketAddr::new(ip, tcp.port())),
            Err(_) if host.contains(':') => format!("{scheme}://{host}"),
            Err(_) => format!("{scheme}://{host}:{}", tcp.port()),
        },
        (None, Some(tcp), _) => {
            ensure!(
                !tcp.ip().is_unspecified(),
                "other replicas cannot call {tcp}; give this host's address as --advertise"
            );
            format!("{scheme}://{tcp}")
        }
        (None, None, Some(Address::Unix(path))) => format!("unix:{}", std::path::absolute(path)?.display()),
        _ => bail!("--advertise needs a TCP address in --listen"),
    };
    text.parse().context("--advertise")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_address_is_completed_from_the_listening_one() {
        let advertised = |given, listening: &str| {
            let listening: Vec<_> = listening.split(' ').map(|it| it.parse().unwrap()).collect();
            advertised(given, &listening, true).map(|it| it.to_string()).ok()
        };
        for (given, listening, expected) in [
            (None, "unix:/a 127.0.0.1:9", Some("https://127.0.0.1:9")),
            (None, "unix:/a", Some("unix:/a")),
            (None, "0.0.0.0:9", None),
            (Some("2001:db8::1"), "[::]:9", Some("https://[2001:db8::1]:9")),
            (Some("host"), "[::]:9", Some("https://host:9")),
            (Some("host:8"), "[::]:9", Some("https://host:8")),
            (Some("host"), "unix:/a", None),
        ] {
            assert_eq!(advertised(given, listening).as_deref(), expected);
        }
    }
}
