//! Callers that prove themselves with a signed token.
