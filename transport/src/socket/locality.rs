//! Finding out which ranks are on this host.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;

use super::Handle;
use crate::error::{During, Result};

/// Tries one local socket for each pair of address and user, so that ranks do not all connect to each other.
#[derive(Default)]
pub(crate) struct LocalityProbe(HashMap<(IpAddr, u32), Result<(), String>>);

impl LocalityProbe {
    /// Returns whether the local socket of `handle` can be reached, or why not. The outer error is a failure
    /// of this process.
    pub fn reaches(&mut self, handle: &Handle) -> Result<Result<(), String>> {
        let home = (handle.address().ip(), handle.user.get());
        if let Some(known) = self.0.get(&home) {
            return Ok(known.clone());
        }
        let is_far =
            |kind| matches!(kind, ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied);
        let answer = match handle.reach_locally() {
            Err(error) if is_far(error.kind()) => Err(error.to_string()),
            other => Ok(other.map(drop).during("looking for ranks on this host")?),
        };
        Ok(self.0.entry(home).or_insert(answer).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;
    use crate::socket::Listener;
    use crate::topology::devices;

    #[test]
    fn one_connection_settles_all_ranks_of_an_address_and_user() {
        let settings = Settings { interfaces: Some("=lo".to_owned()), ..Settings::default() };
        let device = devices(&settings).unwrap().remove(0);
        let listeners = [(); 3].map(|()| Listener::new(&device).unwrap());
        let [first, second, mut foreign] = listeners.each_ref().map(Listener::handle);
        let mut locality = LocalityProbe::default();
        assert_eq!(locality.reaches(&first), Ok(Ok(())));
        drop(listeners);
        assert_eq!(locality.reaches(&second), Ok(Ok(())));
        assert!(locality.reaches(&second.as_if_remote()).unwrap().is_err());
        foreign.user += 1;
        assert!(locality.reaches(&foreign).unwrap().is_err());
    }
}
