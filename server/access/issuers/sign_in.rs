//! Signing in through an OpenID provider: the code flow, with PKCE. The ID token that it ends with is then a bearer
//! token like any other.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use cidrd::pem::read_text;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::source::{HttpCredentials, configuration, https_url, is_loopback, read_body};

/// Anyone can begin a sign-in, and each makes the server call the provider.
static CALLS: Semaphore = Semaphore::const_new(16);
const BUSY: &str = "too many sign-ins are under way; try again";

/// An issuer's `sign_in`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredSignIn {
    #[serde(default)]
    scopes: Vec<String>,
    client_secret_file: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Provider {
    url: String,
    client_id: String,
    scopes: String,
    client_secret_file: Option<PathBuf>,
    credentials: HttpCredentials,
}

/// One person's way to the provider and back. Their browser keeps it meanwhile.
#[derive(Deserialize, Serialize)]
pub struct Attempt {
    pub state: String,
    nonce: String,
    verifier: String,
    redirect_uri: String,
}

impl DeclaredSignIn {
    pub fn checked(
        self,
        folder: &Path,
        audience: &str,
        url: Option<&str>,
        credentials: &HttpCredentials,
    ) -> anyhow::Result<Provider> {
        let url = url.context("sign_in needs the provider's url")?;
        https_url(url).context("its url")?;
        let client_secret_file = self.client_secret_file.map(|path| folder.join(path));
        client_secret_file.iter().try_for_each(|path| read_text("client secret", path).map(drop))?;
        let scopes = ["openid"].into_iter().chain(self.scopes.iter().map(String::as_str).filter(|&it| it != "openid"));
        let (url, client_id, scopes) = (url.into(), audience.into(), Vec::from_iter(scopes).join(" "));
        Ok(Provider { url, client_id, scopes, client_secret_file, credentials: credentials.clone() })
    }
}

impl Attempt {
    pub fn new(redirect_uri: String) -> Self {
        let [state, nonce, verifier] = [(); 3].map(|()| format!("{}{}", uuid::Uuid::new_v4(), uuid::Uuid::new_v4()));
        Self { state, nonce, verifier, redirect_uri }
    }
}

impl Provider {
    /// Where to send the browser.
    pub async fn start(&self, attempt: &Attempt) -> anyhow::Result<Url> {
        let _turn = CALLS.try_acquire().ok().context(BUSY)?;
        let endpoint = configuration(&self.url, &self.credentials).await?.authorization_endpoint;
        let mut url = https_url(&endpoint.unwrap_or_default()).context("cannot use its authorization_endpoint")?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.client_id),
            ("scope", &self.scopes),
            ("redirect_uri", &attempt.redirect_uri),
            ("state", &attempt.state),
            ("nonce", &attempt.nonce),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(Sha256::digest(&attempt.verifier))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url)
    }

    /// The ID token for a code. Its signature is still to be checked.
    pub async fn finish(&self, attempt: &Attempt, code: &str) -> anyhow::Result<String> {
        let _turn = CALLS.try_acquire().ok().context(BUSY)?;
        let endpoint = configuration(&self.url, &self.credentials).await?.token_endpoint;
        let url = https_url(&endpoint.unwrap_or_default()).context("cannot use its token_endpoint")?;
        let secret = self.client_secret_file.as_deref().map(|path| read_text("client secret", path)).transpose()?;
        let mut request = self.credentials.client(is_loopback(&url))?.post(url).form(&[
            ("grant_type", "authorization_code"),
            ("code", code),
            ("client_id", &self.client_id),
            ("redirect_uri", &attempt.redirect_uri),
            ("code_verifier", &attempt.verifier),
        ]);
        if let Some(secret) = secret {
            let [id, secret] =
                [&self.client_id, &secret].map(|it| String::from_iter(form_urlencoded::byte_serialize(it.as_bytes())));
            request = request.basic_auth(id, Some(secret));
        }
        let reply: Value = serde_json::from_str(&read_body(request.send().await?).await?).context("it sent no JSON")?;
        let refusal = || format!("it gave no ID token: {} {}", reply["error"], reply["error_description"]);
        let token = reply["id_token"].as_str().with_context(refusal)?;
        let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap_or_default())?;
        ensure!(
            serde_json::from_slice::<Value>(&claims)?["nonce"] == attempt.nonce,
            "its ID token is for another sign-in"
        );
        Ok(token.to_owned())
    }
}
