//! Which attachment a call is for, and what the runtime asks for it.

use std::env;

use cidrd::wire::excerpt;

use crate::{
    address::parse_interface_address,
    attachment::Attachment,
    config::Config,
    error::{Code, Error, warn},
};

const KNOWN_ARGUMENTS: [&str; 5] = ["IgnoreUnknown", "IP", "K8S_POD_NAME", "K8S_POD_NAMESPACE", "K8S_POD_UID"];

const NETNS_BYTES: usize = 160;

pub fn attachment(network: &str) -> Result<Attachment, Error> {
    Attachment::new(network, &variable("CNI_CONTAINERID"), &variable("CNI_IFNAME"))
}

/// With its pod and its fixed addresses. Only ADD reads them, so that no mistake in them can block a DEL.
pub fn attachment_to_add(config: &Config) -> Result<Attachment, Error> {
    let mut attachment = attachment(&config.network)?;
    let arguments = cni_args();
    attachment.name_pod(&arguments);
    // It goes into a label.
    attachment.netns = Some(variable("CNI_NETNS"))
        .filter(|path| path.starts_with('/') && path.len() <= NETNS_BYTES && !path.contains(char::is_control));
    with_fixed_addresses(config, attachment, &arguments)
}

pub fn with_fixed_addresses(
    config: &Config,
    mut attachment: Attachment,
    arguments: &[(String, String)],
) -> Result<Attachment, Error> {
    let mut add_fixed = |texts: &[String]| {
        let parse = |text: &String| parse_interface_address(text).map_err(|error| error.to_string());
        texts.iter().try_for_each(|text| attachment.add_fixed(parse(text)?))
    };
    let in_runtime_config: Vec<String> = config.get(&["runtimeConfig", "ips"])?.unwrap_or_default();
    add_fixed(&in_runtime_config).map_err(|why| Error::config("runtimeConfig.ips", why))?;
    let in_args: Vec<String> = config.get(&["args", "cni", "ips"])?.unwrap_or_default();
    add_fixed(&in_args).map_err(|why| Error::config("args.cni.ips", why))?;
    let lists = arguments.iter().filter(|(key, _)| key == "IP").flat_map(|(_, list)| list.split(','));
    let in_variable: Vec<_> = lists.filter(|text| !text.is_empty()).map(str::to_owned).collect();
    if in_args.is_empty() {
        add_fixed(&in_variable).map_err(|why| Error::new(Code::Environment, format!("IP in CNI_ARGS: {why}")))?;
    } else if !in_variable.is_empty() {
        warn("IP in CNI_ARGS is ignored, as args.cni.ips overrides it");
    }
    Ok(attachment)
}

/// The pairs of `CNI_ARGS`. All plugins of a chain get the same ones, so an unknown key is only a warning.
fn cni_args() -> Vec<(String, String)> {
    let text = variable("CNI_ARGS");
    let items = || text.split(';').filter(|item| !item.is_empty());
    let is_quiet = items().any(|item| matches!(&*item.to_lowercase(), "ignoreunknown=1" | "ignoreunknown=true"));
    for item in items() {
        let problem = match item.split_once('=') {
            None => "it is not KEY=VALUE",
            Some((key, _)) if KNOWN_ARGUMENTS.contains(&key) => continue,
            Some((key, _)) if key.trim().eq_ignore_ascii_case("IP") => "the key is written IP",
            Some(_) if is_quiet => continue,
            Some(_) => "its key is not known",
        };
        warn(format_args!("{:?} in CNI_ARGS is ignored: {problem}", excerpt(item)));
    }
    items().filter_map(|item| item.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
}

fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}
