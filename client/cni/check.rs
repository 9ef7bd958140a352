//! CHECK's question to the server about addresses that the host has a record of.
//!
//! CRI-O tears a pod down when CHECK fails. A server that is away, or that was restored from a backup, is no cause for
//! that. Only another owner's hold on the address is.

use std::net::IpAddr;

use futures::future::join_all;

use crate::{
    config::Config,
    error::{Code, Error, warn},
};

pub fn warn_of_no_answer(error: &Error) {
    warn(format_args!("{error}; answering from the host's own record"));
}

/// Fails if the server has one of the addresses for another owner, and not for this one.
pub async fn refuse_if_taken(config: &Config, owner: &str, addresses: &[IpAddr]) -> Result<(), Error> {
    let look_up = async |&address: &IpAddr| -> Result<_, Error> {
        Ok(config.impatient_client()?.lookup(&config.ipam.space, address.into(), None).await?)
    };
    for (address, found) in addresses.iter().zip(join_all(addresses.iter().map(look_up)).await) {
        match found {
            Ok(found) if found.items.iter().any(|held| held.owner == owner) => {}
            Ok(found) if found.items.is_empty() && !found.has_withheld => {
                warn(format_args!("the server has no record of {address}; run cidrd-cni adopt on this host"));
            }
            Ok(found) => {
                let holder = found.items.first().map_or("another owner", |held| &held.owner);
                return Err(Error::new(Code::NotHeld, format!("the host has lost {address}: {holder} holds it")));
            }
            Err(error) => warn_of_no_answer(&error),
        }
    }
    Ok(())
}
