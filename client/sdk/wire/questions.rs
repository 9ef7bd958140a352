//! Queries and their answers on the wire.

use super::*;
use crate::{AddressState, AllocationQuery, Count, Forecast, FreeBlock, FreeQuery, Order, Outlook, Span, Unheld};

impl Encode for AllocationQuery {
    type Message = proto::ListAllocationsRequest;

    fn encode(&self) -> Self::Message {
        let Self { filter, order, in_conflict, outside_pools, expires_before } = self;
        let proto::WatchRequest { space, all_spaces, pool, owner, owner_prefix, selector, address, .. } = filter.into();
        let order = match order {
            Order::Owner => proto::Order::Unspecified,
            Order::Address => proto::Order::Address,
        };
        proto::ListAllocationsRequest {
            // An older server knows only the prefix.
            owner_prefix: if owner_prefix.is_empty() { owner.clone() } else { owner_prefix },
            space,
            all_spaces,
            pool,
            owner,
            selector,
            address,
            order: order.into(),
            in_conflict: *in_conflict,
            outside_pools: *outside_pools,
            expires_before: expires_before.map(Into::into),
            ..Default::default()
        }
    }
}

impl TryFrom<proto::ListAllocationsRequest> for AllocationQuery {
    type Error = FieldError;

    fn try_from(request: proto::ListAllocationsRequest) -> Result<Self, FieldError> {
        let proto::ListAllocationsRequest { space, all_spaces, pool, owner, owner_prefix, selector, address, .. } =
            request;
        let order = match decode_enum("order", request.order)? {
            proto::Order::Unspecified | proto::Order::Owner => Order::Owner,
            proto::Order::Address if all_spaces => {
                return Err(FieldError::new("order", "address order is for one space, and not for all"));
            }
            proto::Order::Address => Order::Address,
        };
        let filter = proto::WatchRequest {
            space,
            all_spaces,
            pool,
            owner,
            owner_prefix,
            selector,
            address,
            ..Default::default()
        };
        Ok(Self {
            filter: (&filter).try_into()?,
            order,
            in_conflict: request.in_conflict,
            outside_pools: request.outside_pools,
            expires_before: decode_time("expires_before", request.expires_before)?,
        })
    }
}

impl Encode for FreeQuery {
    type Message = proto::ListFreeBlocksRequest;

    fn encode(&self) -> Self::Message {
        let Self { space, pool, within, prefix_length } = self.clone();
        let (pool, within, prefix_length) = (string(pool), string(within), prefix_length.map(Into::into));
        proto::ListFreeBlocksRequest { space, pool, within, prefix_length, ..Default::default() }
    }
}

impl TryFrom<proto::ListFreeBlocksRequest> for FreeQuery {
    type Error = FieldError;

    fn try_from(request: proto::ListFreeBlocksRequest) -> Result<Self, FieldError> {
        Ok(Self {
            space: decode_space(&request.space),
            pool: given(&request.pool),
            within: parse_given("within", &request.within, Cidr::parse_block)?,
            prefix_length: request.prefix_length.map(|length| decode_length("prefix_length", length)).transpose()?,
        })
    }
}

impl Encode for FreeBlock {
    type Message = proto::FreeBlock;

    fn encode(&self) -> Self::Message {
        let Self { cidr, pool, paused } = self;
        proto::FreeBlock { cidr: cidr.to_string(), pool: string(pool.as_ref()), paused: *paused }
    }
}

impl Decode for proto::FreeBlock {
    type Value = FreeBlock;

    fn decode(self, _: &str) -> Result<FreeBlock, FieldError> {
        let cidr = required("cidr", parse_given("cidr", &self.cidr, decode_cidr)?)?;
        Ok(FreeBlock { cidr, pool: given(&self.pool), paused: self.paused })
    }
}

fn encode_state(state: AddressState) -> i32 {
    i32::from(match state {
        AddressState::Withheld => proto::AddressState::Withheld,
        AddressState::Gateway => proto::AddressState::Gateway,
        AddressState::Reserved => proto::AddressState::Reserved,
        AddressState::Excluded => proto::AddressState::Excluded,
        AddressState::Cooling => proto::AddressState::Cooling,
        AddressState::Draining => proto::AddressState::Draining,
        AddressState::Free => proto::AddressState::Free,
        AddressState::OutsidePools => proto::AddressState::OutsidePools,
        AddressState::Mixed => proto::AddressState::Mixed,
    })
}

impl Encode for Unheld {
    type Message = proto::Unheld;

    fn encode(&self) -> Self::Message {
        let Self { state, pool, extent, excluded_by, last_owner, cooldown_end, paused, gateway_of } = self.clone();
        proto::Unheld {
            state: encode_state(state),
            pool: string(pool),
            extent: string(extent),
            excluded_by: string(excluded_by),
            last_owner: string(last_owner),
            gateway_of: string(gateway_of),
            cooldown_end_time: cooldown_end.map(Into::into),
            paused,
        }
    }
}

impl Decode for proto::Unheld {
    /// `None` for a state that this version does not know, since the lookup's answer stands without it.
    type Value = Option<Unheld>;

    fn decode(self, _: &str) -> Result<Option<Unheld>, FieldError> {
        let Some(&state) = AddressState::ALL.iter().find(|&&state| encode_state(state) == self.state) else {
            return Ok(None);
        };
        let extent = |text: &str| decode_cidr(text).map(Span::from).or_else(|_| text.parse());
        Ok(Some(Unheld {
            state,
            pool: given(&self.pool),
            extent: parse_given("extent", &self.extent, extent)?,
            excluded_by: given(&self.excluded_by),
            last_owner: given(&self.last_owner),
            gateway_of: given(&self.gateway_of),
            cooldown_end: decode_time("cooldown_end_time", self.cooldown_end_time)?,
            paused: self.paused,
        }))
    }
}

fn encode_outlook(outlook: Outlook) -> i32 {
    i32::from(match outlook {
        Outlook::Full => proto::Outlook::Full,
        Outlook::Growing => proto::Outlook::Growing,
        Outlook::TooLittleHistory => proto::Outlook::TooLittleHistory,
        Outlook::NotGrowing => proto::Outlook::NotGrowing,
        Outlook::Closed => proto::Outlook::Closed,
    })
}

impl Encode for Forecast {
    type Message = proto::Forecast;

    fn encode(&self) -> Self::Message {
        let Self { space, pool, family, prefix_length, free, outlook, days, blocks_per_day, full_time } = self.clone();
        proto::Forecast {
            space,
            pool,
            family: encode_family(Some(family)),
            prefix_length: prefix_length.into(),
            free: free.to_string(),
            outlook: encode_outlook(outlook),
            days,
            blocks_per_day,
            full_time: full_time.map(Into::into),
        }
    }
}

impl Decode for proto::Forecast {
    type Value = Forecast;

    fn decode(self, _: &str) -> Result<Forecast, FieldError> {
        let outlook = Outlook::ALL.iter().copied().find(|&outlook| encode_outlook(outlook) == self.outlook);
        Ok(Forecast {
            family: required("family", decode_family("family", self.family)?)?,
            prefix_length: decode_length("prefix_length", self.prefix_length)?,
            free: required("free", Count::parse(&self.free))?,
            outlook: required("outlook", outlook)?,
            days: self.days,
            blocks_per_day: self.blocks_per_day,
            full_time: decode_time("full_time", self.full_time)?,
            space: self.space,
            pool: self.pool,
        })
    }
}
