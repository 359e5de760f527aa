//! The variables that decide whether and how NCCL uses Genever.

use std::path::Path;
use std::time::Duration;

use genever_collectives::tuning::Table;
use genever_transport::aside::NetPlugins;
use genever_transport::{Assignment, Settings, Variables};
use rustix::fs::Access;

use super::finding::{Finding, State};
use super::libraries::Loaded;
use crate::library;

/// NCCL's switches that take GIN away when they are 0.
const GIN_NEEDS: [&str; 3] = ["NCCL_GIN_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE"];

fn is_unknown(name: &str) -> bool {
    name.to_ascii_uppercase().starts_with("GENEVER_")
        && !Settings::reference().contains(&format!("| `{name}` |"))
}

/// The settings without those that [`findings`] rejects, so that the other checks can go on.
pub fn settings(variables: &Variables) -> Settings {
    let known = variables.pairs().filter(|(name, _)| !is_unknown(name));
    let valid = known.filter(|variable| Settings::from_variables([variable.clone()]).is_ok());
    Settings::from_variables(valid).unwrap_or_default()
}

pub fn findings(variables: &Variables, settings: &Settings) -> Vec<Finding> {
    const TOPIC: &str = "settings";
    const LIST: &str = "`genever settings` lists the variables and their values";
    let complain = |text| State::Warning.of(TOPIC, text).remedy("correct the file");
    let mut found: Vec<_> = variables.complaints().iter().map(complain).collect();
    // A site's own network is no fault, and the check of host traffic reports it.
    let plugins = NetPlugins::read(variables);
    let is_built_in_network =
        plugins.other_network().is_some() && plugins.plugin_network().is_none();
    // One at a time, so that every bad one is named.
    for (name, value) in variables.pairs() {
        if is_unknown(&name) {
            let detail = format!("{name} is not a setting and is ignored");
            found.push(State::Warning.of(TOPIC, detail).remedy(LIST));
        } else if GIN_NEEDS.contains(&&*name) && value.trim() == "0" {
            let detail = format!("{name}=0 makes NCCL refuse or limit GIN");
            found.push(State::Warning.of(TOPIC, detail).remedy("unset it"));
        } else if name == "NCCL_CROSS_NIC" && value.trim() == "0" {
            let detail = "NCCL_CROSS_NIC=0 makes NCCL limit GIN to the ranks of one rail";
            found.push(State::Note.of(TOPIC, detail).remedy("unset it if the rails meet"));
        } else if name == "NCCL_NET" && is_built_in_network {
            let detail = format!("NCCL_NET={value} keeps NCCL's own traffic off Genever");
            found.push(State::Warning.of(TOPIC, detail).remedy("unset it"));
        } else if let Err(error) = Settings::from_variables([(name, value)]) {
            found.push(State::Failed.of(TOPIC, error).remedy("correct it, or unset it"));
        }
    }
    let Settings { trace, tuning, .. } = settings;
    if let Some(cause) = trace.as_deref().and_then(why_unwritable) {
        found.push(
            State::Failed.of(TOPIC, format!("GENEVER_TRACE: {cause}")).remedy("name another file"),
        );
    }
    if let Some(Err(error)) = tuning.as_deref().map(Table::load) {
        found.push(
            State::Warning
                .of(TOPIC, error)
                .remedy("make it with `genever tune`, or unset GENEVER_TUNING"),
        );
    }
    if found.is_empty() {
        found.push(State::Ok.of(TOPIC, "all are valid"));
    }
    let is_setting =
        |it: &&Assignment| ["GENEVER_", "NCCL_"].iter().any(|start| it.name.starts_with(start));
    for Assignment { name, value, file, .. } in variables.iter().filter(is_setting) {
        let source = file.as_ref().map_or("the environment".into(), |file| file.to_string_lossy());
        found.push(State::Ok.of(TOPIC, format!("{name}={value}, from {source}")));
    }
    found
}

/// Returns why the file cannot be written, without creating it. A folder whose name has a `%`
/// pattern is not checked.
fn why_unwritable(file: &Path) -> Option<String> {
    let folder = file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let cause = match file.metadata() {
        _ if folder.to_string_lossy().contains('%') => return None,
        Ok(found) if !found.is_file() => "it is not a regular file".to_owned(),
        Ok(_) => rustix::fs::access(file, Access::WRITE_OK).err()?.to_string(),
        Err(_) => rustix::fs::access(folder.join(""), Access::WRITE_OK).err()?.to_string(),
    };
    Some(format!("{} cannot be written: {cause}", file.display()))
}

/// Whether NCCL would load Genever in this environment.
pub fn plugin(variables: &Variables, limit: Duration) -> Finding {
    const TOPIC: &str = "plugin";
    const REMEDY: &str = "start jobs with `genever run --`, or after `eval \"$(genever env)\"`";
    for name in ["NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN"] {
        let value = variables.get(name).unwrap_or_default();
        let Some(entry) = value.split(',').find(|entry| NetPlugins::is_genever(entry)) else {
            continue;
        };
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
    let detail = match variables.get("NCCL_NET_PLUGIN") {
        Some(other) => format!("NCCL_NET_PLUGIN={other}, so NCCL does not load Genever here"),
        None => "NCCL_NET_PLUGIN is not set, so NCCL does not load Genever here".to_owned(),
    };
    State::Note.of(TOPIC, detail).remedy(REMEDY)
}
