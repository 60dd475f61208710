//! The modules of the host's crates import each other in no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;

use crate::checkout::files;

/// Every path that a file imports or spells out.
#[derive(Default)]
struct Paths {
    prefix: Vec<String>,
    all: Vec<Vec<String>>,
}

impl Visit<'_> for Paths {
    fn visit_use_tree(&mut self, tree: &syn::UseTree) {
        let depth = self.prefix.len();
        match tree {
            syn::UseTree::Path(syn::UsePath { ident, .. }) => self.prefix.push(ident.to_string()),
            syn::UseTree::Name(syn::UseName { ident })
            | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
                self.all.push([&self.prefix[..], &[ident.to_string()]].concat());
            }
            _ => self.all.push(self.prefix.clone()),
        }
        syn::visit::visit_use_tree(self, tree);
        self.prefix.truncate(depth);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.all.push(path.segments.iter().map(|one| one.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    /// Unit tests may use anything.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

fn paths(text: &str) -> Vec<Vec<String>> {
    let mut paths = Paths::default();
    paths.visit_file(&syn::parse_file(text).unwrap());
    paths.all
}

/// What is left when modules that import none of the rest, or that none imports, are taken away one by one.
fn in_cycles(sources: &[(&Path, &str)]) -> BTreeMap<String, BTreeSet<String>> {
    let root = sources.iter().find(|(path, _)| *path == Path::new("lib.rs")).unwrap().1;
    let homes = paths(root).into_iter().filter(|path| path.len() > 1);
    let homes: BTreeMap<_, _> =
        homes.map(|path| (path[path.len() - 1].clone(), path[0].clone())).collect();
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, text) in sources {
        let name = file.with_extension("");
        let parts: Vec<_> = name.iter().filter(|part| *part != "mod").collect();
        let module = parts[0].to_str().unwrap().to_owned();
        let used = paths(text).into_iter().filter_map(|path| {
            let ups = path.iter().take_while(|part| *part == "super").count();
            let from_root = path.first()? == "crate" || ups == parts.len();
            let name = path.get(ups.max(1)).filter(|_| from_root)?;
            Some(homes.get(name).unwrap_or(name).clone())
        });
        imports.entry(module.clone()).or_default().extend(used.filter(|name| *name != module));
    }
    loop {
        let before = imports.clone();
        imports.values_mut().for_each(|used| used.retain(|name| before.contains_key(name)));
        imports
            .retain(|name, used| !used.is_empty() && before.values().any(|by| by.contains(name)));
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_modules_of_the_host_form_a_cycle() {
    for folder in ["", "bootstrap/", "runtime/", "cli/", "capi/", "capi/common/", "capi/nccl/"] {
        let folder = &format!("host/{folder}src");
        let all = Vec::from_iter(files(folder));
        let sources = all.iter().map(|(path, text)| (path.strip_prefix(folder).unwrap(), &**text));
        assert_eq!(in_cycles(&Vec::from_iter(sources)), BTreeMap::new(), "in {folder}");
    }
}

#[test]
fn a_cycle_is_found_through_any_form_of_path() {
    let sources = [
        ("lib.rs", "pub use a::A;"),
        ("a.rs", "use super::{b::{self, B}, d};"),
        ("b/inner.rs", "fn f() { super::super::c::g() }"),
        ("c/mod.rs", "struct C(Vec<crate::A>);"),
        ("d.rs", ""),
    ];
    let found = in_cycles(&sources.map(|(path, text)| (Path::new(path), text)));
    assert_eq!(Vec::from_iter(found.keys()), ["a", "b", "c"]);
}
