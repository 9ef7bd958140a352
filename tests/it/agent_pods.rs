//! The pods controller.
