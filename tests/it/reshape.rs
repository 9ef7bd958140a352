//! Changing the shape of a plan that is in use.
