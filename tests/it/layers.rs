//! Imports run one way: down the layers, and never in a circle between the files or folders of one folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{UseTree, visit::Visit};

/// A module's or an item's path from its crate's root.
type Name = Vec<String>;

/// Each crate's root, and its folders from the top down. Those on one level may import each other, but not in a circle.
const CRATES: [(&str, &[&str]); 5] = [
    (
        "server/main.rs",
        &["router", "grpc json web", "net", "service", "access replica", "engine", "store backup", "ledger"],
    ),
    ("client/sdk/lib.rs", &["support rpc", "wire", "model"]),
    ("client/agent/main.rs", &["nodes pods claims advertise whereabouts", "cluster_api", "resources host", "kube"]),
    ("client/cli/main.rs", &[]),
    ("client/cni/main.rs", &[]),
];

#[derive(Default)]
struct Crate {
    /// What each module names outside its tests.
    references: BTreeMap<Name, BTreeSet<Name>>,
    /// From the name that a `use` gives, to the name that it imports.
    aliases: BTreeMap<Name, Name>,
}

struct Reader<'a> {
    found: &'a mut Crate,
    module: Name,
    /// Where the module's own modules are.
    folder: PathBuf,
}

impl Reader<'_> {
    fn read(&mut self, file: &Path) {
        self.found.references.entry(self.module.clone()).or_default();
        self.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
    }

    /// A path into another crate gives a name that no module has.
    fn refer(&mut self, path: &[String]) -> Name {
        let mut name = self.module.clone();
        for segment in path {
            match &**segment {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(segment.clone()),
            }
        }
        self.found.references.get_mut(&self.module).unwrap().insert(name.clone());
        name
    }

    fn import(&mut self, start: &[String], tree: &UseTree) {
        let (imported, given) = match tree {
            UseTree::Path(path) => return self.import(&[start, &[path.ident.to_string()]].concat(), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(start, tree)),
            UseTree::Glob(_) => return drop(self.refer(start)),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let target = self.refer(&[start, &[imported.to_string()]].concat());
        self.found.aliases.insert([&self.module[..], &[given.to_string()]].concat(), target);
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let is_test = |attribute: &syn::Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|it| it == "test");
        if item.attrs.iter().any(is_test) || item.content.is_some() {
            return;
        }
        let (module, folder) =
            ([&self.module[..], &[item.ident.to_string()]].concat(), self.folder.join(item.ident.to_string()));
        let file = if folder.join("mod.rs").exists() { folder.join("mod.rs") } else { folder.with_extension("rs") };
        Reader { found: self.found, module, folder }.read(&file);
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.refer(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        syn::visit::visit_path(self, path);
    }
}

impl Crate {
    fn read(root: &Path) -> Self {
        let mut found = Self::default();
        Reader { found: &mut found, module: Name::new(), folder: root.parent().unwrap().into() }.read(root);
        found
    }

    /// The module that defines a name, through any re-exports.
    fn home_of(&self, name: &[String]) -> Name {
        let known = (0..=name.len()).rfind(|&length| self.references.contains_key(&name[..length])).unwrap();
        match name.get(..=known).and_then(|item| self.aliases.get(item).filter(|target| !target.starts_with(item))) {
            Some(target) => self.home_of(&[&target[..], &name[known + 1..]].concat()),
            None => name[..known].to_vec(),
        }
    }

    /// Each import, as one between two entries of the innermost folder that has both its ends.
    fn imports(&self) -> BTreeSet<(String, String)> {
        let each =
            self.references.iter().flat_map(|(from, names)| names.iter().map(move |name| (from, self.home_of(name))));
        let between_siblings = |(from, to): (&Name, Name)| {
            let parting = from.iter().zip(&to).position(|(a, b)| a != b)?;
            Some((from[..=parting].join("/"), to[..=parting].join("/")))
        };
        each.filter_map(between_siblings).collect()
    }
}

/// The imports that are on a circle, or between two.
fn circles(mut imports: BTreeSet<(String, String)>) -> BTreeSet<(String, String)> {
    loop {
        let before = imports.clone();
        imports.retain(|(from, to)| before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from));
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn imports_run_down_the_layers_and_never_in_a_circle() {
    let mut faults = Vec::new();
    for (root, layers) in CRATES {
        let imports = Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(root)).imports();
        for folder in layers.iter().flat_map(|layer| layer.split(' ')) {
            assert!(imports.iter().any(|(from, to)| from == folder || to == folder), "{root} has no {folder}");
        }
        let level = |folder: &str| layers.iter().position(|layer| layer.split(' ').any(|it| it == folder));
        let upward = imports.iter().filter(|(from, to)| level(from).zip(level(to)).is_some_and(|(from, to)| to < from));
        faults.extend(upward.map(|(from, to)| format!("{root}: {from} imports {to}, which is above it")));
        faults.extend(circles(imports).iter().map(|(from, to)| format!("{root}: {from} imports {to}, on a circle")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("a")).unwrap();
    for (file, text) in [
        ("main.rs", "mod a; mod b; mod c; use b::Thing;"),
        ("a/mod.rs", "mod inner;"),
        ("a/inner.rs", "use crate::{Thing, c};"),
        ("b.rs", "pub struct Thing(Option<super::a::Other>);"),
        ("c.rs", "#[cfg(test)] mod tests { use crate::a; }"),
    ] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    let found = circles(Crate::read(&folder.path().join("main.rs")).imports());
    assert_eq!(found, [("a".into(), "b".into()), ("b".into(), "a".into())].into());
}
