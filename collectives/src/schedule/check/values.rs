//! The symbols that the checker moves in place of numbers.

use std::collections::HashMap;

use super::Flaw;

/// Equal values are the same operations on the same inputs, and so have the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Input { rank: u32, part: u32 },
    Reduced { number: u32, part: u32 },
}

impl Value {
    pub fn part(self) -> u32 {
        let (Self::Input { part, .. } | Self::Reduced { part, .. }) = self;
        part
    }
}

/// The reductions so far.
#[derive(Default)]
pub struct Values {
    numbers: HashMap<Vec<Value>, u32>,
    /// By number: whose inputs it holds.
    contributors: Vec<Vec<u32>>,
}

impl Values {
    /// What `rank` gets by reducing `terms` in their order.
    pub fn reduce(&mut self, rank: u32, part: u32, terms: Vec<Value>) -> Result<Value, Flaw> {
        if let Some(&number) = self.numbers.get(&terms) {
            return Ok(Value::Reduced { number, part });
        }
        let mut all: Vec<_> = terms.iter().flat_map(|term| self.ranks(term)).copied().collect();
        all.sort_unstable();
        if let Some(pair) = all.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Flaw::Duplicate { rank, of: pair[0] });
        }
        let number = self.contributors.len() as u32;
        self.contributors.push(all);
        self.numbers.insert(terms, number);
        Ok(Value::Reduced { number, part })
    }

    /// How many ranks' inputs `value` holds.
    pub fn contributions(&self, value: Value) -> usize {
        self.ranks(&value).len()
    }

    fn ranks<'a>(&'a self, value: &'a Value) -> &'a [u32] {
        match value {
            Value::Input { rank, .. } => std::slice::from_ref(rank),
            Value::Reduced { number, .. } => &self.contributors[*number as usize],
        }
    }
}
