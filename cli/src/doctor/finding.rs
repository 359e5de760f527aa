//! One line of the report.

use std::fmt::{self, Display};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// Something is absent or unknown, but jobs on this host lose nothing by it.
    Note,
    /// Jobs run, but slower or with less than the hardware allows.
    Warning,
    /// Jobs would fail.
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub topic: String,
    pub state: State,
    pub detail: String,
    pub remedy: Option<String>,
}

impl State {
    pub fn of(self, topic: impl Display, detail: impl Display) -> Finding {
        Finding { topic: topic.to_string(), state: self, detail: detail.to_string(), remedy: None }
    }

    /// A warning where it `matters`, and otherwise a note.
    pub fn warning_if(matters: bool) -> Self {
        if matters { Self::Warning } else { Self::Note }
    }
}

impl Finding {
    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }
}

impl Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            State::Ok => "ok",
            State::Note => "note",
            State::Warning => "WARNING",
            State::Failed => "FAILED",
        };
        write!(formatter, "{state:8}{:19} {}", self.topic, self.detail)?;
        if let Some(remedy) = &self.remedy {
            write!(formatter, "\n{:28}-> {remedy}", "")?;
        }
        Ok(())
    }
}
