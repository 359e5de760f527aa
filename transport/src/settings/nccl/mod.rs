//! NCCL's variables for sockets, InfiniBand and GIN: what each value counts as, and the warnings about those
//! that do not work as they are written. `table` says what Genever does with each variable.

mod syntax;
mod table;
#[cfg(test)]
mod tests;

use std::fmt::Write;

use parking_lot::Mutex;
use syntax::{Reading, Syntax};
use table::SECTIONS;

use crate::settings::Variables;
use crate::settings::values::is_wrapping;

/// Something that carries a job's bytes between hosts. A variable brings a warning only once one that it
/// concerns is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carrier {
    /// The net table, on TCP.
    NetOnTcp,
    /// The net table, on an RDMA port.
    NetOnRdma,
    /// A group's queues, on `tcp`.
    QueuesOnTcp,
    /// A group's queues, on `verbs`.
    QueuesOnVerbs,
    /// A group's queues, on `mlx5`.
    QueuesOnMlx5,
}

/// One of NCCL's variables. A name that ends in `*` stands for several, in the table only.
struct Entry {
    name: &'static str,
    treatment: Treatment,
    /// The rest of its row, and of its warning.
    note: &'static str,
}

enum Treatment {
    /// Genever reads it for these carriers.
    Read(&'static [Carrier], Syntax),
    /// NCCL applies it above the tables.
    ByNccl,
    /// It is about something that Genever does not have.
    Meaningless,
    /// These carriers do without it. The numbers bring no warning: they are NCCL's default, or ask for what
    /// Genever does anyway.
    Ignored(&'static [Carrier], &'static [i64]),
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    SECTIONS.iter().flat_map(|(_, entries)| *entries)
}

/// Returns the trimmed value of `name` among `variables`, which is empty if it is unset.
fn value_of<'a>(name: &str, variables: &'a [(String, String)]) -> &'a str {
    let found = variables.iter().find(|(known, _)| known == name);
    found.map_or("", |(_, value)| value.trim_matches(is_wrapping))
}

fn read(syntax: Syntax, value: &str, variables: &[(String, String)]) -> Reading {
    match value.trim_matches(is_wrapping) {
        "" => Reading { value: String::new(), is_faithful: true },
        value => syntax.read(value, value_of("NCCL_IB_ADDR_FAMILY", variables)),
    }
}

/// Returns the valid or empty value that `value` counts as, if Genever reads the variable.
pub(super) fn effective_value(
    name: &str,
    value: &str,
    variables: &[(String, String)],
) -> Option<String> {
    match entries().find(|entry| entry.name == name)?.treatment {
        Treatment::Read(_, syntax) => Some(read(syntax, value, variables).value),
        _ => None,
    }
}

impl Entry {
    fn warning(&self, in_use: &[Carrier], variables: &[(String, String)]) -> Option<String> {
        let Self { name, note, .. } = self;
        let value = Some(value_of(name, variables)).filter(|value| !value.is_empty())?;
        let concerns = |carriers: &[Carrier]| carriers.iter().any(|it| in_use.contains(it));
        match self.treatment {
            Treatment::Read(carriers, syntax) if concerns(carriers) => {
                let Reading { value: counted, is_faithful } = read(syntax, value, variables);
                let counted = if counted.is_empty() { "unset" } else { &counted };
                (!is_faithful)
                    .then(|| format!("{name}={value:?} is unusual, and counts as {counted}"))
            }
            Treatment::Ignored(carriers, harmless) if concerns(carriers) => {
                let number = syntax::number(value, 0);
                let is_harmless = number.is_some_and(|(number, _)| harmless.contains(&number));
                (!is_harmless).then(|| format!("{name}={value} is ignored by Genever. {note}"))
            }
            _ => None,
        }
    }
}

fn warnings(in_use: &[Carrier], variables: &[(String, String)]) -> Vec<String> {
    entries().filter_map(|entry| entry.warning(in_use, variables)).collect()
}

impl Carrier {
    /// Returns a sentence for each of NCCL's variables that concerns one of the carriers `in_use`, and is
    /// ignored or does not count as it is written.
    pub fn ignored_settings(in_use: &[Self], variables: &Variables) -> Vec<String> {
        warnings(in_use, &variables.pairs().collect::<Vec<_>>())
    }

    /// Logs those sentences for this carrier. Each is logged once in a process.
    pub fn warn_of_ignored_settings(self) {
        static IN_USE: Mutex<Vec<Carrier>> = Mutex::new(Vec::new());
        let mut in_use = IN_USE.lock();
        if in_use.contains(&self) {
            return;
        }
        let variables = Variables::read();
        let logged = Self::ignored_settings(&in_use, &variables);
        in_use.push(self);
        for warning in Self::ignored_settings(&[self], &variables) {
            if !logged.contains(&warning) {
                tracing::warn!("{warning}");
            }
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::NetOnTcp => "the net table on TCP",
            Self::NetOnRdma => "the net table on RDMA",
            Self::QueuesOnTcp => "`tcp`",
            Self::QueuesOnVerbs => "`verbs`",
            Self::QueuesOnMlx5 => "`mlx5`",
        }
    }
}

impl Treatment {
    fn describe(&self) -> String {
        match self {
            Self::Read(..) => "Honoured".to_owned(),
            Self::ByNccl => "Honoured by NCCL".to_owned(),
            Self::Meaningless => "No meaning".to_owned(),
            Self::Ignored(carriers, harmless) => {
                let carriers: Vec<_> = carriers.iter().map(|carrier| carrier.label()).collect();
                let harmless: Vec<_> = harmless.iter().map(i64::to_string).collect();
                let unless = if harmless.is_empty() { "" } else { " unless it is " };
                format!(
                    "Ignored; warns for {}{unless}{}",
                    carriers.join(", "),
                    harmless.join(" or ")
                )
            }
        }
    }
}

/// The table in Markdown, with a heading for each section.
pub(super) fn reference() -> String {
    let section = |(title, entries): &(&str, &[Entry])| {
        let mut text = format!("## {title}\n\n| Variable | Treatment | Note |\n|---|---|---|\n");
        for Entry { name, treatment, note } in *entries {
            let _ = writeln!(text, "| `{name}` | {} | {note} |", treatment.describe());
        }
        text
    };
    SECTIONS.iter().map(section).collect::<Vec<_>>().join("\n")
}
