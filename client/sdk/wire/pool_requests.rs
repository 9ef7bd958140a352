//! Changes to pools on the wire.

use super::*;
use crate::{
    AppliedPools, ApplyPoolsRequest, CreatePoolRequest, DeletePoolRequest, PoolField, SavedPool, UpdatePoolRequest,
};

/// The path in an update's mask that moves the pool.
const PARENT: &str = "parent";

impl Encode for CreatePoolRequest {
    type Message = proto::CreatePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { spec, carve, absorb, reservation } = self;
        let carve = carve.iter().map(|&(family, length)| proto::Carve {
            family: encode_family(Some(family)),
            prefix_length: length.into(),
        });
        proto::CreatePoolRequest {
            pool: Some(spec.encode()),
            carve: carve.collect(),
            validate_only: false,
            absorb: *absorb,
            reservation: string(reservation.as_ref()),
        }
    }
}

impl TryFrom<proto::CreatePoolRequest> for CreatePoolRequest {
    type Error = FieldError;

    fn try_from(request: proto::CreatePoolRequest) -> Result<Self, FieldError> {
        let carve = request.carve.iter().map(|carve| {
            let family = required("carve.family", decode_family("carve.family", carve.family)?)?;
            Ok((family, decode_length("carve.prefix_length", carve.prefix_length)?))
        });
        let carve = carve.collect::<Result<_, FieldError>>()?;
        Ok(Self {
            spec: required("pool", request.pool)?.try_into()?,
            carve,
            absorb: request.absorb,
            reservation: given(&request.reservation),
        })
    }
}

impl Encode for DeletePoolRequest {
    type Message = proto::DeletePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, name, revision, dissolve } = self.clone();
        let (revision, epoch) = encode_precondition(revision.as_ref());
        proto::DeletePoolRequest { space, name, revision, epoch, validate_only: false, dissolve }
    }
}

impl From<proto::DeletePoolRequest> for DeletePoolRequest {
    fn from(request: proto::DeletePoolRequest) -> Self {
        let revision = decode_precondition(request.revision, &request.epoch);
        Self {
            space: decode_space(&request.space),
            name: request.name.trim().to_owned(),
            revision,
            dissolve: request.dissolve,
        }
    }
}

impl Encode for UpdatePoolRequest {
    type Message = proto::UpdatePoolRequest;

    fn encode(&self) -> Self::Message {
        let Self { spec, fields, revision, allow_stranded_blocks, absorb, reparent } = self;
        let paths = strings(fields).into_iter().chain(reparent.then(|| PARENT.to_owned())).collect();
        let (revision, epoch) = encode_precondition(revision.as_ref());
        proto::UpdatePoolRequest {
            pool: Some(spec.encode()),
            update_mask: Some(prost_types::FieldMask { paths }),
            revision,
            epoch,
            allow_stranded_blocks: *allow_stranded_blocks,
            absorb: *absorb,
            validate_only: false,
        }
    }
}

impl TryFrom<proto::UpdatePoolRequest> for UpdatePoolRequest {
    type Error = FieldError;

    fn try_from(request: proto::UpdatePoolRequest) -> Result<Self, FieldError> {
        let mut paths = request.update_mask.unwrap_or_default().paths;
        if paths.is_empty() {
            return Err(FieldError::new("update_mask", "is required; name the fields to replace, such as \"ranges\""));
        }
        let reparent = paths.extract_if(.., |path| path.trim() == PARENT).count() > 0;
        let named: Vec<PoolField> = parse_each("update_mask", &paths, str::parse)?;
        Ok(Self {
            spec: required("pool", request.pool)?.try_into()?,
            // Each once, however often it is named, since each is copied in the server's writer.
            fields: PoolField::ALL.iter().copied().filter(|field| named.contains(field)).collect(),
            revision: decode_precondition(request.revision, &request.epoch),
            allow_stranded_blocks: request.allow_stranded_blocks,
            absorb: request.absorb,
            reparent,
        })
    }
}

impl Encode for ApplyPoolsRequest {
    type Message = proto::ApplyPoolsRequest;

    fn encode(&self) -> Self::Message {
        let Self { create, update, delete } = self;
        proto::ApplyPoolsRequest {
            create: create.iter().map(Encode::encode).collect(),
            update: update.iter().map(Encode::encode).collect(),
            delete: delete.iter().map(Encode::encode).collect(),
            validate_only: false,
        }
    }
}

impl TryFrom<proto::ApplyPoolsResponse> for AppliedPools {
    type Error = FieldError;

    fn try_from(reply: proto::ApplyPoolsResponse) -> Result<Self, FieldError> {
        let created = reply.created.into_iter().map(|it| saved(it.pool, it.warnings, it.epoch));
        let updated = reply.updated.into_iter().map(|it| saved(it.pool, it.warnings, it.epoch));
        Ok(Self { created: created.collect::<Result<_, _>>()?, updated: updated.collect::<Result<_, _>>()? })
    }
}

pub(super) fn saved(pool: Option<proto::Pool>, warnings: Vec<String>, epoch: String) -> Result<SavedPool, FieldError> {
    Ok(SavedPool { pool: required("pool", pool)?.decode(&epoch)?, warnings })
}
