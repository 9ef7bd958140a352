//! The space of each VRF. It must be the same for every file, or a subnet would be apart from its addresses.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use cidrd::{Pool, wire::excerpt};

/// The column, and the label by which a pool remembers its VRF.
pub const VRF_LABEL: &str = "vrf";

pub struct Spaces<'a> {
    /// For rows with no VRF.
    global: Rc<str>,
    /// `--vrf`.
    chosen: HashMap<&'a str, Rc<str>>,
    unused_choices: BTreeSet<&'a str>,
    /// The VRFs that have a space, from earlier imports and from this file, by their name without the route distinguisher.
    placed: HashMap<String, HashMap<String, Rc<str>>>,
    /// A VRF of each space that has one.
    tenants: HashMap<Rc<str>, String>,
}

impl<'a> Spaces<'a> {
    pub fn new<'b>(global: &str, chosen: &'a [(String, String)], imported: impl Iterator<Item = &'b Pool>) -> Self {
        let chosen: HashMap<_, _> = chosen.iter().map(|(vrf, space)| (&**vrf, Rc::from(&**space))).collect();
        let (unused_choices, placed, tenants) = (chosen.keys().copied().collect(), HashMap::new(), HashMap::new());
        let mut spaces = Self { global: global.into(), chosen, unused_choices, placed, tenants };
        for Pool { spec, .. } in imported {
            spec.labels.get(VRF_LABEL).into_iter().for_each(|vrf| spaces.place(vrf, spec.space.as_str().into()));
        }
        spaces
    }

    pub fn of(&mut self, vrf: Option<&str>) -> Result<Rc<str>, String> {
        let Some(vrf) = vrf else { return Ok(self.global.clone()) };
        let (name, fix) =
            (name_of(vrf), || format!("choose its space with --vrf {:?}", format!("{}=SPACE", excerpt(vrf))));
        if let Some((choice, space)) = self.chosen.get_key_value(vrf).or(self.chosen.get_key_value(name)) {
            self.unused_choices.remove(choice);
            return Ok(space.clone());
        }
        let namesakes = self.placed.get(name);
        if let Some(space) = namesakes.and_then(|it| it.get(vrf).or(it.get(name))) {
            return Ok(space.clone());
        }
        if let Some(namesakes) = namesakes.filter(|_| name == vrf) {
            let only = namesakes.values().next().filter(|_| namesakes.len() == 1);
            return only.cloned().ok_or_else(|| format!("several VRFs have the name {:?}; {}", excerpt(vrf), fix()));
        }
        let space = Rc::<str>::from(space_name(name));
        let problem = match self.tenants.get(&space) {
            _ if space.is_empty() => "gives no name for a space".into(),
            _ if space == self.global => format!("would share the space {space} with the rows that have no VRF"),
            Some(other) => format!("would share the space {space} with the VRF {other:?}"),
            None => {
                self.place(vrf, space.clone());
                return Ok(space);
            }
        };
        Err(format!("the VRF {:?} {problem}; {}", excerpt(vrf), fix()))
    }

    pub fn unused_choices(&self) -> impl Iterator<Item = &str> {
        self.unused_choices.iter().copied()
    }

    fn place(&mut self, vrf: &str, space: Rc<str>) {
        self.tenants.entry(space.clone()).or_insert_with(|| vrf.to_owned());
        self.placed.entry(name_of(vrf).to_owned()).or_default().entry(vrf.to_owned()).or_insert(space);
    }
}

/// NetBox exports `blue (65000:1)`, and imports `blue`.
fn name_of(vrf: &str) -> &str {
    let parts = vrf.strip_suffix(')').and_then(|rest| rest.rsplit_once(" ("));
    parts.filter(|(_, distinguisher)| distinguisher.contains(':')).map_or(vrf, |(name, _)| name)
}

/// `Lab net` is `Lab-net`.
fn space_name(vrf: &str) -> String {
    let words = vrf.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("-").trim_start_matches(['-', '_', '.']).to_owned()
}

pub fn choice(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.rsplit_once('=').map(|(vrf, space)| (vrf.trim().to_owned(), space.trim().to_owned()));
    parts.filter(|(vrf, space)| !vrf.is_empty() && !space.is_empty()).ok_or("write VRF=SPACE, such as 'Lab net=lab'")
}
