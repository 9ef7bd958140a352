//! Finds the cluster, its credentials and its proxy, by kubectl's rules.

use std::{
    env,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

/// From the given kubeconfig, or else those of `KUBECONFIG`, `~/.kube/config`, or the pod's service account.
pub async fn load(kubeconfig: Option<&Path>) -> anyhow::Result<Config> {
    let mut paths = kubeconfig.map_or_else(default_paths, |path| vec![path.to_owned()]);
    let names = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
    let unusable = || format!("cannot use the kubeconfig {names}");
    paths.retain(|path| kubeconfig.is_some() || path.exists());
    let merge = |merged: Kubeconfig, path| merged.merge(Kubeconfig::read_from(path)?);
    let file = paths.iter().try_fold(Kubeconfig::default(), merge).with_context(unusable)?;
    if kubeconfig.is_none() && file.current_context.as_deref().is_none_or(str::is_empty) {
        let advice = "give --kubeconfig, set KUBECONFIG, or run in a pod";
        return Config::incluster().with_context(|| format!("found no cluster in [{names}]; {advice}"));
    }

    let own_proxy = proxy_url_of(&file);
    let mut config = match Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await {
        Err(KubeconfigError::ParseNoProxy(cause)) => {
            Err(anyhow!("cannot read NO_PROXY: {cause}; remove that entry, or the stray comma"))
        }
        config => config.with_context(unusable),
    }?;
    let no_proxy =
        ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| env::var(name).ok()).find(|it| !it.is_empty());
    let from_environment = config.proxy_url.take().map(|url| url.to_string());
    let proxy =
        own_proxy.or(from_environment.filter(|_| !is_direct(&config.cluster_url, &no_proxy.unwrap_or_default())));
    config.proxy_url = proxy.as_deref().map(parse_proxy).transpose()?;
    Ok(config)
}

/// Reads the credentials anew, which may run an exec plugin and so block.
pub fn client(config: Config) -> anyhow::Result<Client> {
    Client::try_from(config).map_err(|error| match error {
        // rustls passes the certificate parser's error on without its type.
        kube::Error::RustlsTls(cause) if cause.to_string().contains("UnsupportedCertVersion") => anyhow!(
            "the client certificate for Kubernetes is X.509 version 1, and the agent needs version 3; sign it again \
             with an extension such as extendedKeyUsage=clientAuth, or use a token"
        ),
        error => anyhow!("cannot set up the Kubernetes client: {error}"),
    })
}

fn default_paths() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

/// The current cluster's `proxy-url`. kubectl uses it whatever `NO_PROXY` says, and the library does not.
fn proxy_url_of(file: &Kubeconfig) -> Option<String> {
    let context = file.contexts.iter().find(|it| Some(&it.name) == file.current_context.as_ref())?.context.as_ref()?;
    let cluster = file.clusters.iter().find(|it| it.name == context.cluster)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

/// The servers for which kubectl skips `HTTPS_PROXY` and the library does not: those on loopback or without TLS,
/// and those that `NO_PROXY` covers by a parent domain, an IPv6 range, or an address with a port.
fn is_direct(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default();
    let is_loopback =
        host.trim_matches(['[', ']']).parse::<IpAddr>().map_or(host == "localhost", |it| it.is_loopback());
    let with_port = format!("{host}:{}", server.port_u16().unwrap_or(443));
    let matcher = Matcher::builder().https("http://any-proxy").no(no_proxy).build();
    is_loopback || no_proxy.split(',').any(|entry| entry.trim() == with_port) || matcher.intercept(server).is_none()
}

/// No error repeats the URL, which may hold a password.
fn parse_proxy(text: &str) -> anyhow::Result<Uri> {
    let with_scheme = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url: Uri = with_scheme.parse().context("cannot read the URL of the proxy for Kubernetes")?;
    let scheme = url.scheme_str().unwrap_or_default();
    ensure!(
        matches!(scheme, "http" | "https" | "socks5" | "socks5h"),
        "the proxy for Kubernetes is {scheme}://, and must be http://, https:// or socks5://"
    );
    ensure!(
        !(scheme.starts_with("socks") && text.contains('@')),
        "the agent cannot log in to a SOCKS5 proxy; use one without a password, or an HTTP proxy"
    );
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environments_proxy_is_skipped_where_kubectl_skips_it() {
        for (server, no_proxy, expected) in [
            ("https://api.example.com:6443", "", false),
            ("https://api.example.com:6443", "example.com", true),
            ("https://api.example.com:6443", "ample.com", false),
            ("https://192.0.2.1:6443", "a, 192.0.2.1:6443", true),
            ("https://192.0.2.1:6443", "192.0.2.1:443", false),
            ("https://[2001:db8::1]:6443", "2001:db8::/32", true),
            ("https://[2001:db8::1]:6443", "2001:db9::/32", false),
            ("https://127.0.0.2:6443", "", true),
            ("https://[::1]:6443", "", true),
            ("https://localhost:6443", "", true),
            ("http://192.0.2.1:8080", "", true),
        ] {
            assert_eq!(is_direct(&server.parse().unwrap(), no_proxy), expected, "{server} with NO_PROXY={no_proxy}");
        }
    }

    #[test]
    fn a_proxy_is_http_by_default_and_a_refusal_shows_no_password() {
        assert_eq!(parse_proxy("proxy:3128").unwrap(), "http://proxy:3128/");
        for (url, cause) in [("socks5://a:secret@proxy:1080", "log in"), ("ftp://a:secret@proxy", "is ftp://")] {
            let error = parse_proxy(url).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
