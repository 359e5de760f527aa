//! The classic BPF programs that choose a port's frames.

use socket2::SockFilter;

use crate::{Error, Result};

const LOAD_WORD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
const LOAD_CONSTANT: u16 = (libc::BPF_LD | libc::BPF_IMM) as u16;
const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// Takes no frame.
pub const NOTHING: SockFilter = SockFilter::new(RETURN, 0, 0, 0);

/// Leaves out the frames that this host sends. `PACKET_IGNORE_OUTGOING` does not, for several queues.
const INCOMING_ONLY: [SockFilter; 4] = [
    SockFilter::new(LOAD_WORD, 0, 0, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32),
    SockFilter::new(JUMP_IF_EQUAL, 0, 1, libc::PACKET_OUTGOING as u32),
    NOTHING,
    SockFilter::new(LOAD_CONSTANT, 0, 0, 0),
];

/// Returns the program that takes those incoming frames which the user's filter takes.
pub fn program(filter: Option<&str>) -> Result<Vec<SockFilter>> {
    let theirs = match filter {
        Some(text) => parse(text).ok_or_else(|| {
            Error::Usage(format!(
                "the filter {text:?} is not what `tcpdump -ddd EXPRESSION` prints: \
                 a count, and then four numbers for each instruction"
            ))
        })?,
        None => vec![SockFilter::new(RETURN, 0, 0, u32::MAX)],
    };
    Ok(INCOMING_ONLY.into_iter().chain(theirs).collect())
}

/// Commas may stand for the line ends, as in the filters of `tc` and iptables.
fn parse(text: &str) -> Option<Vec<SockFilter>> {
    let words = text.split(',').flat_map(str::split_whitespace);
    let numbers: Vec<u32> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let (&count, rest) = numbers.split_first()?;
    let (instructions, []) = rest.as_chunks() else { return None };
    let is_whole = (1..=libc::BPF_MAXINSNS as u32).contains(&count);
    if !is_whole || instructions.len() != count as usize {
        return None;
    }
    let instruction = |&[code, if_true, if_false, constant]: &[u32; 4]| {
        let (if_true, if_false) = (if_true.try_into().ok()?, if_false.try_into().ok()?);
        Some(SockFilter::new(code.try_into().ok()?, if_true, if_false, constant))
    };
    instructions.iter().map(instruction).collect()
}
