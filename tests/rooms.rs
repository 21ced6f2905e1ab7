//! Imports point down the list of rooms in `docs/architecture.md`, and the doors stop at the engine.
//!
//! This reads the source as text, and finds every path that starts with `crate::` or climbs with `super::`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The rooms that only translate. Those above them are held to the same rule, apart from `cli`, whose
/// repair commands work on a store with no engine.
const DOORS: [&str; 8] = ["embedded", "management", "shovel", "api", "remote", "client", "server", "amqp"];
const BEHIND_THE_ENGINE: [&str; 5] = ["stream", "dispatch", "queue", "routing", "store"];
/// What any room may use, and what may use any room.
const SHARED: [&str; 2] = ["error", "text_file"];
const ROOTS: [&str; 3] = ["lib", "main", "internals"];

/// One path in the source: the file that has it, that file's module, and what it names.
struct Import {
    file: PathBuf,
    from: Vec<String>,
    to: Vec<String>,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The first column of the table under "Rooms", top first.
fn rooms() -> Vec<String> {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Rooms")).unwrap();
    section.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split('`').next()?.into())).collect()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then(|| path.into())),
    }
}

fn module_of(file: &Path) -> Vec<String> {
    let path = file.strip_prefix(root().join("src")).unwrap().with_extension("");
    path.iter().map(|part| part.to_string_lossy().into_owned()).filter(|part| part != "mod").collect()
}

/// Reads a path from the front of `rest`, and adds it to `found` below `prefix`. Braces give several.
fn read_paths(rest: &mut &str, mut prefix: Vec<String>, found: &mut Vec<Vec<String>>) {
    loop {
        *rest = rest.trim_start();
        if let Some(mut inner) = rest.strip_prefix('{') {
            while !inner.trim_start().starts_with('}') {
                read_paths(&mut inner, prefix.clone(), found);
                inner = &inner[inner.find([',', '}']).unwrap()..];
                inner = inner.strip_prefix(',').unwrap_or(inner);
            }
            return *rest = &inner.trim_start()[1..];
        }
        let (name, after) = rest.split_at(rest.find(|c: char| c != '_' && !c.is_alphanumeric()).unwrap_or(0));
        match name {
            "crate" => prefix.clear(),
            "super" => drop(prefix.pop()),
            "self" | "" => {}
            _ => prefix.push(name.into()),
        }
        *rest = after.strip_prefix("::").unwrap_or(after);
        if !after.starts_with("::") {
            return found.push(prefix);
        }
    }
}

/// What `source`, the text of `module`, names in the crate. Comments and a final test module do not count.
fn paths_in(source: &str, module: &[String]) -> Vec<Vec<String>> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code =
        source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
    let (mut rest, mut found) = (&code[..], Vec::new());
    while let Some(at) = ["crate::", "super::"].iter().filter_map(|start| rest.find(start)).min() {
        let is_visibility = rest[..at].ends_with("pub(in ");
        rest = &rest[at..];
        let mut unused = Vec::new();
        read_paths(&mut rest, module.to_vec(), if is_visibility { &mut unused } else { &mut found });
    }
    found
}

fn imports() -> Vec<Import> {
    let mut all = Vec::new();
    for file in files_under(&root().join("src")) {
        let from = module_of(&file);
        if !ROOTS.contains(&&*from[0]) && !from.contains(&"tests".into()) {
            let paths = paths_in(&fs::read_to_string(&file).unwrap(), &from).into_iter();
            all.extend(paths.filter(|to| !to.is_empty()).map(|to| Import {
                file: file.clone(),
                from: from.clone(),
                to,
            }));
        }
    }
    assert!(all.len() > 1000, "only {} paths were found", all.len());
    all
}

#[track_caller]
fn assert_none(is_wrong: impl Fn(&str, &str) -> bool) {
    let wrong = imports().into_iter().filter(|it| is_wrong(&it.from[0], &it.to[0]));
    let wrong: Vec<String> = wrong.map(|it| format!("{}: {}", it.file.display(), it.to.join("::"))).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_way_of_writing_a_path_is_found() {
    let source = "use crate::{a::{self, B as C}, d::*};\n// crate::no\npub(in crate::no) fn f() { super::super::e::f() }";
    let found = paths_in(source, &["room".into(), "file".into()]);
    assert_eq!(found.iter().map(|path| path.join("::")).collect::<Vec<_>>(), ["a", "a::B", "d", "e::f"]);
}

#[test]
fn every_room_is_on_the_list() {
    let modules = files_under(&root().join("src")).into_iter().map(|file| module_of(&file).remove(0));
    let found = modules.filter(|name| !SHARED.contains(&&**name) && !ROOTS.contains(&&**name));
    assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(rooms()));
}

#[test]
fn no_room_imports_one_above_it() {
    let rooms = rooms();
    let depth = |name: &str| rooms.iter().position(|room| room == name);
    assert_none(|from, to| match (depth(from), depth(to)) {
        _ if from == to || SHARED.contains(&to) => false,
        (Some(from), Some(to)) => to < from,
        // What the crate's root exports belongs to the rooms from `embedded` down.
        (Some(_), None) => !["cli", "embedded"].contains(&from),
        (None, _) => true,
    });
}

#[test]
fn no_door_reaches_past_the_engine() {
    assert_none(|from, to| DOORS.contains(&from) && BEHIND_THE_ENGINE.contains(&to));
}

/// The parts of `folder`, files and folders alike, that are in a circle of imports or lead to one.
fn circles_in(folder: &str, imports: &[Import]) -> Vec<String> {
    let module: Vec<String> = folder.split('/').map(String::from).collect();
    let part = |path: &[String]| path.strip_prefix(&module[..])?.first().cloned();
    let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (from, to) in imports.iter().filter_map(|it| part(&it.from).zip(part(&it.to))) {
        // What `mod.rs` exports would hide which file is meant.
        let path = root().join("src").join(folder).join(&to);
        assert!(path.is_dir() || path.with_extension("rs").exists(), "{from} must name the file of {to}");
        uses.entry(from.clone()).or_default().extend(Some(to).filter(|to| *to != from));
    }
    assert!(!uses.is_empty(), "no imports were found in {folder}");
    while let Some(leaf) = uses.keys().find(|file| uses[*file].iter().all(|used| !uses.contains_key(used))) {
        uses.remove(&leaf.clone());
    }
    uses.into_keys().collect()
}

#[test]
fn the_files_of_dispatch_the_topology_and_management_import_each_other_in_no_circle() {
    let imports = imports();
    let inner = ["api", "definitions", "json", "metrics"].map(|name| format!("management/{name}"));
    for folder in ["shovel", "client", "dispatch", "sync/ring", "engine/topology", "management"]
        .into_iter()
        .chain(inner.iter().map(String::as_str))
    {
        assert_eq!(circles_in(folder, &imports), [""; 0], "in {folder}");
    }
}
