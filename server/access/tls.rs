//! The server's side of TLS.

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use cidrd::pem::{read_authorities, read_certificates, read_key};
use tokio::net::TcpStream;
use tokio_rustls::{
    LazyConfigAcceptor,
    rustls::{
        DigitallySignedStruct, DistinguishedName, Error, NamedGroup, ServerConfig, SignatureScheme,
        client::{danger::HandshakeSignatureValid, verify_server_name},
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, ServerName, UnixTime},
        server::{
            Acceptor, ParsedCertificate, WebPkiClientVerifier,
            danger::{ClientCertVerified, ClientCertVerifier},
        },
    },
    server::TlsStream,
};

/// A client's certificate and its chain. A connection can outlast the authorities that it began under.
#[derive(Debug)]
pub struct Presented {
    leaf: CertificateDer<'static>,
    chain: Vec<CertificateDer<'static>>,
    /// The authorities that last trusted it, and until when that verdict holds.
    trusted_by: Mutex<Option<(Arc<dyn ClientCertVerifier>, SystemTime)>>,
}

impl Presented {
    /// In DER.
    pub fn leaf(&self) -> &[u8] {
        &self.leaf
    }

    /// When the next of its certificates expires. One that has expired already is not on the trusted path.
    fn next_expiry(&self, now: SystemTime) -> SystemTime {
        let ends = self.chain.iter().chain([&self.leaf]).filter_map(|der| {
            let last_second = x509_parser::parse_x509_certificate(der).ok()?.1.validity().not_after.timestamp();
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(u64::try_from(last_second).ok()? + 1))
        });
        ends.filter(|&end| end > now).min().unwrap_or(now)
    }
}

#[derive(Clone)]
pub struct Tls {
    config: Arc<ServerConfig>,
    /// For clients that have X25519. rustls would ask them for P-384, which takes a round trip and a millisecond on each side.
    without_p384: Arc<ServerConfig>,
    clients: Arc<dyn ClientCertVerifier>,
    own: Arc<[CertificateDer<'static>]>,
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path, client_authorities: Option<&Path>) -> anyhow::Result<Self> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let clients = match client_authorities {
            Some(path) => {
                WebPkiClientVerifier::builder_with_provider(read_authorities(path)?.into(), provider.clone()).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mismatch = || format!("{} is not the key of {}", key.display(), certificate.display());
        let own = read_certificates(certificate)?;
        let private_key = read_key(key)?;
        let config = |provider: Arc<CryptoProvider>| {
            let builder = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(Arc::new(DeferredVerifier(clients.clone())));
            let mut config = builder.with_single_cert(own.clone(), private_key.clone_key()).with_context(mismatch)?;
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            anyhow::Ok(Arc::new(config))
        };
        let mut quick = CryptoProvider::clone(&provider);
        quick.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Ok(Self { config: config(provider)?, without_p384: config(quick.into())?, clients, own: own.into() })
    }

    /// Whether the server's certificate is for this host name.
    pub fn is_for(&self, host: &str) -> bool {
        let leaf = self.own.first().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
        leaf.zip(ServerName::try_from(host).ok()).is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(TlsStream<TcpStream>, Option<Presented>)> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        let has_x25519 = start.client_hello().named_groups().is_some_and(|it| it.contains(&NamedGroup::X25519));
        let stream = start.into_stream(if has_x25519 { &self.without_p384 } else { &self.config }.clone()).await?;
        let chain = stream.get_ref().1.peer_certificates().and_then(<[_]>::split_first);
        let presented =
            chain.map(|(leaf, chain)| Presented { leaf: leaf.clone(), chain: chain.to_vec(), trusted_by: None.into() });
        Ok((stream, presented))
    }

    /// Until when these authorities trust a client's certificate.
    pub fn verify(&self, presented: &Presented) -> Result<SystemTime, Error> {
        let (mut trusted_by, now) =
            (presented.trusted_by.lock().unwrap_or_else(PoisonError::into_inner), SystemTime::now());
        if let Some((authorities, until)) = &*trusted_by
            && Arc::ptr_eq(authorities, &self.clients)
            && now < *until
        {
            return Ok(*until);
        }
        self.clients.verify_client_cert(&presented.leaf, &presented.chain, UnixTime::now())?;
        Ok(trusted_by.insert((self.clients.clone(), presented.next_expiry(now))).1)
    }
}

/// Leaves the chain to [`Tls::verify`]. A TLS 1.3 client that is refused in the handshake sees only a closed
/// connection, and would retry without ever learning why. Health checks connect with no certificate anyway.
#[derive(Debug)]
struct DeferredVerifier(Arc<dyn ClientCertVerifier>);

type Signed = Result<HandshakeSignatureValid, Error>;

impl ClientCertVerifier for DeferredVerifier {
    fn offer_client_auth(&self) -> bool {
        self.0.offer_client_auth()
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, message: &[u8], leaf: &CertificateDer, signed: &DigitallySignedStruct) -> Signed {
        self.0.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(&self, message: &[u8], leaf: &CertificateDer, signed: &DigitallySignedStruct) -> Signed {
        self.0.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
