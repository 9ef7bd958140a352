//! All that makes the server match the file.

use cidrd::OUT_OF_SCOPE;

use super::{comparison::Comparison, mark, pools, reservations};
use crate::failure::Failure;

pub struct Changes<'a> {
    pub comparison: &'a Comparison,
    pub pools: Vec<pools::Step<'a>>,
    pub reservations: Vec<reservations::Step<'a>>,
}

impl<'a> Changes<'a> {
    pub fn find(comparison: &'a Comparison) -> Result<Self, Failure> {
        let (mut pools, mut reservations) = (pools::declared(comparison)?, reservations::declared(comparison));
        if comparison.options.prune {
            pools.extend(pools::leftovers(comparison));
            reservations.extend(reservations::leftovers(comparison));
        }
        Ok(Self { comparison, pools, reservations })
    }

    /// What the file asks for and does not get.
    pub fn warnings(&self) -> Vec<String> {
        let Comparison { declared, marks, options, pools, .. } = self.comparison;
        let mut warnings = Vec::new();
        if options.prune && !pools.is_empty() && !pools.values().any(|pool| marks.contains(mark::of_pool(pool))) {
            let fix = if declared.name.is_some() { "" } else { "give it a `name` and " };
            warnings.push(format!(
                "no pool is known as this file's, so none is pruned; if it has moved, {fix}apply it once with --claim"
            ));
        }
        if !options.prune && declared.pools.is_empty() && declared.reservations.is_empty() {
            warnings.push("the file declares no pools".into());
        }
        for (key @ (_, name), pool) in &declared.pools {
            let current = pools.get(key).map(|pool| &pool.spec);
            if let Some(parent) = pool.value.parent.as_ref().filter(|&parent| parent != OUT_OF_SCOPE)
                && current.is_some_and(|current| current.parent.as_deref() == Some(OUT_OF_SCOPE))
                && !self.comparison.knows_pool(&key.0, parent)
            {
                warnings.push(format!(
                    "pool {name} keeps its parent, which is outside your scope, so `parent: {parent}` is not checked"
                ));
            }
        }
        for step in self.pools.iter().filter(|_| options.paused) {
            let is_paused = step.action.sent().or(pools.get(step.key).map(|it| &it.spec)).is_some_and(|it| it.paused);
            if is_paused && declared.pools.get(step.key).is_some_and(|pool| pool.value.paused == Some(false)) {
                warnings.push(format!("pool {} is paused, since --paused overrides `paused: false`", step.key.1));
            }
        }
        for step in self.reservations.iter().filter(|step| matches!(step.action, reservations::Action::InUse)) {
            warnings
                .push(format!("reservation {} is in use, so its labels and description stay as they are", step.key.1));
        }
        warnings
    }
}
