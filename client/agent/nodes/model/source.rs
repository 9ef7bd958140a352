//! Where the blocks of one family come from.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pool,
    HostPrefix,
    Gce,
    Aws,
}

impl Source {
    /// The cloud's name, as it appears in an allocation's source label. `None` if this is no cloud.
    pub fn cloud(self) -> Option<&'static str> {
        match self {
            Self::Pool | Self::HostPrefix => None,
            Self::Gce => Some("gce"),
            Self::Aws => Some("aws"),
        }
    }

    /// Fails for a cloud whose Cargo feature is off.
    pub fn check_built(self) -> Result<(), String> {
        let feature = match self {
            Self::Gce if !cfg!(feature = "gcp") => "gcp",
            Self::Aws if !cfg!(feature = "aws") => "aws",
            _ => return Ok(()),
        };
        Err(format!("this cidrd-agent was built without that cloud; build it with --features {feature}"))
    }
}
