//! That the manual quotes messages and names files which exist.

use std::path::Path;

/// The text of the files under `folder`, with the continued lines of strings joined.
fn sources(folder: &Path) -> String {
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let path = entry.unwrap().path();
        if path.is_dir() {
            sources(&path)
        } else {
            std::fs::read_to_string(path).unwrap_or_default()
        }
    };
    let text: String = std::fs::read_dir(folder).unwrap().map(read).collect();
    let code: Vec<_> = text.lines().map(str::trim).filter(|line| !line.starts_with("//")).collect();
    code.join("\n").replace("\\\n", "")
}

#[test]
fn troubleshooting_quotes_real_messages() {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let folders = std::fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path().join("src"));
    let folders = folders.filter(|folder| folder.is_dir()).chain([root.join("python/genever")]);
    let code: String = folders.map(|folder| sources(&folder)).collect();

    let page = std::fs::read_to_string(root.join("docs/troubleshooting.md")).unwrap();
    let tables = page.split("| The message says |").skip(1);
    let cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    let quotes: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(quotes.len() > 20, "{quotes:?}");
    let is_said =
        |quote: &&str| code.lines().any(|line| quote.split(" … ").all(|part| line.contains(part)));
    let missing: Vec<_> = quotes.into_iter().filter(|quote| !is_said(quote)).collect();
    assert!(missing.is_empty(), "no message says {missing:#?}");
}

#[test]
fn architecture_names_real_files() {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let page = std::fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let is_file =
        |span: &&str| span.ends_with(".rs") || span.contains('/') && span.ends_with(".cuh");
    let files: Vec<_> = page.split('`').skip(1).step_by(2).filter(is_file).collect();
    assert!(files.len() > 20, "{files:?}");
    let exists =
        |file: &&str| root.join(file).exists() || root.join("transport/src").join(file).exists();
    let missing: Vec<_> = files.into_iter().filter(|file| !exists(file)).collect();
    assert_eq!(missing, [""; 0]);
}
