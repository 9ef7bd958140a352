//! Asking the plan: tree, free, whois and forecast.
