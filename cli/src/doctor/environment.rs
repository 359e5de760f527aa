//! The variables that decide whether and how NCCL uses Genever.

use std::time::Duration;

use genever_transport::Settings;

use super::finding::{Finding, State};
use super::libraries::Loaded;
use crate::library;

/// NCCL's switches that take GIN away when they are 0.
const GIN_NEEDS: [&str; 4] =
    ["NCCL_GIN_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE", "NCCL_CROSS_NIC"];

fn variables() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_unknown(name: &str) -> bool {
    name.to_ascii_uppercase().starts_with("GENEVER_")
        && !Settings::reference().contains(&format!("| `{name}` |"))
}

/// The settings without those that [`findings`] rejects, so that the other checks can go on.
pub fn settings() -> Settings {
    let known = variables().filter(|(name, _)| !is_unknown(name));
    let valid = known.filter(|variable| Settings::from_variables([variable.clone()]).is_ok());
    Settings::from_variables(valid).unwrap_or_default()
}

pub fn findings() -> Vec<Finding> {
    const TOPIC: &str = "settings";
    const LIST: &str = "`genever settings` lists the variables and their values";
    let mut found = Vec::new();
    // One at a time, so that every bad one is named.
    for (name, value) in variables() {
        if is_unknown(&name) {
            let detail = format!("{name} is not a setting and is ignored");
            found.push(State::Warning.of(TOPIC, detail).remedy(LIST));
        } else if GIN_NEEDS.contains(&&*name) && value.trim() == "0" {
            let detail = format!("{name}=0 makes NCCL refuse or limit GIN");
            found.push(State::Warning.of(TOPIC, detail).remedy("unset it"));
        } else if name == "NCCL_NET" && !value.is_empty() && !value.eq_ignore_ascii_case("genever")
        {
            let detail = format!("NCCL_NET={value} keeps NCCL's own traffic off Genever");
            found.push(State::Warning.of(TOPIC, detail).remedy("unset it"));
        } else if let Err(error) = Settings::from_variables([(name, value)]) {
            found.push(State::Failed.of(TOPIC, error).remedy("correct it, or unset it"));
        }
    }
    if found.is_empty() {
        found.push(State::Ok.of(TOPIC, "all are valid"));
    }
    found
}

/// Whether NCCL would load Genever in this environment.
pub fn plugin(limit: Duration) -> Finding {
    const TOPIC: &str = "plugin";
    const REMEDY: &str = "start jobs with `genever run --`, or after `eval \"$(genever env)\"`";
    let is_ours = |entry: &&str| {
        let files = [library::NAME, library::ALIAS, library::INSTALLED, library::LINK];
        *entry == "genever" || files.iter().any(|it| entry.ends_with(it))
    };
    for name in ["NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN"] {
        let value = variable(name).unwrap_or_default();
        let Some(entry) = value.split(',').find(is_ours) else { continue };
        let file = if entry == "genever" { library::ALIAS } else { entry };
        let (state, problem) = match Loaded::ask(file, limit) {
            Ok(_) => return State::Ok.of(TOPIC, format!("{name}={value}")),
            Err(error) if file.contains('/') => (State::Failed, format!("{error:#}")),
            Err(_) => (
                State::Warning,
                format!("the loader has no {file}, so only a Python that has the wheel finds it"),
            ),
        };
        return state.of(TOPIC, format!("{name}={value}, but {problem}")).remedy(REMEDY);
    }
    let detail = match variable("NCCL_NET_PLUGIN") {
        Some(other) => format!("NCCL_NET_PLUGIN={other}, so NCCL does not load Genever here"),
        None => "NCCL_NET_PLUGIN is not set, so NCCL does not load Genever here".to_owned(),
    };
    State::Note.of(TOPIC, detail).remedy(REMEDY)
}
