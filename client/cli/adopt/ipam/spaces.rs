//! The space of each VRF. It must be the same for every file, or a subnet would be apart from its addresses.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use cidrd::{
    DEFAULT_SPACE,
    wire::{excerpt, listed},
};

use super::{Export, earlier::Placement, names::Source};

type SpaceSet = BTreeSet<Rc<str>>;

pub struct Spaces<'a> {
    /// For rows with no VRF.
    global: Rc<str>,
    /// `--vrf`.
    chosen: HashMap<&'a str, Rc<str>>,
    unused_choices: BTreeSet<&'a str>,
    /// The VRFs that have a space, from earlier imports and from this file, by their name without the route distinguisher.
    placed: HashMap<String, HashMap<String, SpaceSet>>,
    /// A VRF of each space that has one.
    tenants: HashMap<Rc<str>, String>,
    /// Where this program's earlier rows with no VRF went, in all and by section. "" is no section.
    global_spaces: SpaceSet,
    sections: HashMap<&'a str, SpaceSet>,
    source: Source,
    allows_second_space: bool,
}

impl<'a> Spaces<'a> {
    pub fn new(global: &str, export: &Export<'a>, earlier: &'a BTreeSet<Placement>) -> Self {
        let chosen: HashMap<_, _> = export.vrfs.iter().map(|(vrf, space)| (&**vrf, Rc::from(&**space))).collect();
        let mut spaces = Self {
            global: global.into(),
            unused_choices: chosen.keys().copied().collect(),
            chosen,
            placed: HashMap::new(),
            tenants: export.vrfs.iter().map(|(vrf, space)| (Rc::from(&**space), vrf.clone())).collect(),
            global_spaces: SpaceSet::new(),
            sections: HashMap::new(),
            source: export.source,
            allows_second_space: export.allows_second_space,
        };
        for Placement { source, vrf, section, space } in earlier {
            let space = Rc::<str>::from(&**space);
            if let Some(vrf) = vrf {
                spaces.place(vrf, space);
            } else if source == export.source.name() {
                spaces.sections.entry(section.as_deref().unwrap_or_default()).or_default().insert(space.clone());
                spaces.global_spaces.insert(space);
            }
        }
        spaces
    }

    pub fn of(&mut self, vrf: Option<&str>, section: Option<&str>) -> Result<Rc<str>, String> {
        let Some(vrf) = vrf else { return self.of_global(section) };
        let (name, fix) =
            (name_of(vrf), || format!("choose its space with --vrf {:?}", format!("{}=SPACE", excerpt(vrf))));
        let namesakes = self.placed.get(name);
        let known = namesakes.and_then(|it| it.get(vrf).or(it.get(name)));
        // Without its route distinguisher, it is any VRF of that name.
        let guessed =
            || namesakes.filter(|_| name == vrf).into_iter().flat_map(HashMap::values).flatten().cloned().collect();
        let (is_guess, known) = (known.is_none(), known.cloned().unwrap_or_else(guessed));
        if let Some((choice, space)) = self.chosen.get_key_value(vrf).or(self.chosen.get_key_value(name)) {
            self.unused_choices.remove(choice);
            return self.check(space, &known, || format!("the VRF {:?}", excerpt(vrf)), "leave --vrf out");
        }
        match known.first() {
            Some(only) if known.len() == 1 => return Ok(only.clone()),
            Some(_) if is_guess => return Err(format!("several VRFs have the name {:?}; {}", excerpt(vrf), fix())),
            Some(_) => {
                return Err(format!("the VRF {:?} is in the spaces {}; {}", excerpt(vrf), listed(&known), fix()));
            }
            None => {}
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

    fn of_global(&self, section: Option<&str>) -> Result<Rc<str>, String> {
        let (is_phpipam, fix) = (self.source == Source::Phpipam, "give that as --space");
        let section = section.filter(|_| is_phpipam);
        if let Some((section, known)) = section.and_then(|section| self.sections.get_key_value(section)) {
            return self.check(&self.global, known, || format!("the section {:?}", excerpt(section)), fix);
        }
        let is_new_section = section.is_some() && !self.sections.contains_key("");
        if is_new_section || (is_phpipam && *self.global != *DEFAULT_SPACE) {
            return Ok(self.global.clone());
        }
        self.check(&self.global, &self.global_spaces, || "rows with no VRF".into(), fix)
    }

    /// `known` is where earlier imports put `what`.
    fn check(
        &self,
        space: &Rc<str>,
        known: &SpaceSet,
        what: impl Fn() -> String,
        fix: &str,
    ) -> Result<Rc<str>, String> {
        if known.is_empty() || known.contains(space) || self.allows_second_space {
            return Ok(space.clone());
        }
        Err(format!(
            "an earlier import put {} in the space {}, not {space}; {fix}, or give --second-space if this is another network",
            what(),
            listed(known)
        ))
    }

    fn place(&mut self, vrf: &str, space: Rc<str>) {
        self.tenants.entry(space.clone()).or_insert_with(|| vrf.to_owned());
        self.placed.entry(name_of(vrf).to_owned()).or_default().entry(vrf.to_owned()).or_default().insert(space);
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
