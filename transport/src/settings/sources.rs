//! The variables as NCCL sees them: the environment, then the user's file, then the site's.
//!
//! NCCL copies its files into the environment at its first call. Genever may be asked earlier, or without
//! NCCL, so it reads them itself.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::PREFIX;
use super::values::is_wrapping;

const SITE_FILE: &str = "/etc/nccl.conf";

/// A variable with its value, and where that was set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assignment {
    /// The variable.
    pub name: String,
    /// As it was written.
    pub value: String,
    /// `None` for the environment.
    pub file: Option<PathBuf>,
}

/// All variables of this process. The first assignment to a name counts, even an empty one.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    assignments: Vec<Assignment>,
    complaints: Vec<String>,
}

impl Variables {
    /// Reads the environment; `NCCL_CONF_FILE`, or else `~/.nccl.conf`; and `/etc/nccl.conf`.
    pub fn read() -> Self {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let named = std::env::var_os("NCCL_CONF_FILE").filter(|it| !it.is_empty());
        let in_home = || Some(Path::new(&std::env::var_os("HOME")?).join(".nccl.conf"));
        let mut variables = Self::default();
        for (name, value) in std::env::vars_os() {
            variables.assignments.push(Assignment {
                name: text(name),
                value: text(value),
                file: None,
            });
        }
        if let Some(file) = named.clone().map(PathBuf::from).or_else(in_home) {
            variables.add_file(&file, named.is_some());
        }
        variables.add_file(Path::new(SITE_FILE), false);
        variables
    }

    /// The assignments that count.
    pub fn iter(&self) -> impl Iterator<Item = &Assignment> {
        self.assignments.iter()
    }

    /// Their names and values.
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        self.iter().map(|it| (it.name.clone(), it.value.clone()))
    }

    /// A variable's value, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = &self.iter().find(|it| it.name == name)?.value;
        Some(value.trim_matches(is_wrapping)).filter(|value| !value.is_empty())
    }

    /// One sentence for each file that cannot be read, and for each line that seems meant as a setting and
    /// has no effect.
    pub fn complaints(&self) -> &[String] {
        &self.complaints
    }

    fn add_file(&mut self, file: &Path, must_exist: bool) {
        match std::fs::read(file) {
            Ok(bytes) => self.add_text(file, &String::from_utf8_lossy(&bytes)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && !must_exist => {}
            Err(error) => {
                self.complaints.push(format!("{} cannot be read: {error}", file.display()))
            }
        }
    }

    /// NCCL takes all before the `=` for the name. Genever keeps to that for NCCL's variables, so that both
    /// go by the same values, and is lenient with its own.
    fn add_text(&mut self, file: &Path, text: &str) {
        if text.contains('\0') {
            return self
                .complaints
                .push(format!("{} is ignored: save it as UTF-8", file.display()));
        }
        for (number, line) in (1..).zip(text.lines()) {
            let Some((written, value)) = line.split_once('=') else { continue };
            let name = written.trim_matches(is_wrapping);
            let name = name.strip_prefix("export ").unwrap_or(name).trim_start();
            if name.starts_with(PREFIX) && name != written {
                // NCCL may have copied the line into the environment, where it would look misspelt.
                self.assignments.retain(|it| it.name != written);
            } else if name != written && name.starts_with("NCCL_") {
                self.complaints.push(format!(
                    "{}, line {number}: NCCL takes {written:?} for the name, so {name} is not set; \
                     write {name}=VALUE with nothing before or around the name",
                    file.display()
                ));
                continue;
            }
            if !name.starts_with('#') && self.iter().all(|it| it.name != name) {
                let (name, value) = (name.to_owned(), value.to_owned());
                self.assignments.push(Assignment { name, value, file: Some(file.to_owned()) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> Variables {
        let mut variables = Variables::default();
        for (number, text) in files.iter().enumerate() {
            variables.add_text(Path::new(&number.to_string()), text);
        }
        variables
    }

    #[test]
    fn the_first_assignment_counts_even_if_it_is_empty() {
        let variables = read(&["A=1\nA=2\nB=\n#C=3", "A=4\nB=5\nC==eth0\nno sign"]);
        assert_eq!(
            ["A", "B", "C"].map(|name| variables.get(name)),
            [Some("1"), None, Some("=eth0")]
        );
        let files: Vec<_> = variables.iter().map(|it| it.file.clone().unwrap()).collect();
        assert_eq!(files, ["0", "0", "1"].map(PathBuf::from));
    }

    #[test]
    fn genevers_own_lines_work_as_people_save_them() {
        for line in [
            "GENEVER_LINK=tcp\r\n",
            "\u{feff}GENEVER_LINK=tcp",
            "  GENEVER_LINK = \"tcp\" ",
            "# GENEVER_LINK=local\nexport GENEVER_LINK='tcp'\n",
        ] {
            let variables = read(&[line]);
            assert_eq!(variables.get("GENEVER_LINK"), Some("tcp"), "{line:?}");
            assert_eq!(variables.complaints(), [""; 0]);
        }
    }

    #[test]
    fn a_line_that_nccl_passes_over_is_passed_over_and_named() {
        for line in ["\u{feff}NCCL_IB_TC=106", "NCCL_IB_TC = 106", "export NCCL_IB_TC=106"] {
            let variables = read(&[&format!("# The site's class.\r\n{line}\r\nNCCL_IB_SL=3\r\n")]);
            assert_eq!(
                (variables.get("NCCL_IB_TC"), variables.get("NCCL_IB_SL")),
                (None, Some("3"))
            );
            let [complaint] = variables.complaints() else { panic!("{variables:?}") };
            assert!(
                complaint.starts_with("0, line 2: ") && complaint.contains("NCCL_IB_TC is not set")
            );
        }
        assert_eq!(read(&["N\0C\0"]).complaints(), ["0 is ignored: save it as UTF-8"]);
    }
}
