//! The stub resolver. It gives every name a stand-in address and remembers which, so no query leaves the sandbox.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use chock_policy::network::Name;

/// The most names that a sandbox can look up in its life. An address is never reused, as a client may still hold it.
pub const MAX_NAMES: usize = 32_768;
pub const FIRST_STAND_IN: u32 = Ipv4Addr::new(198, 19, 0, 1).to_bits();

const HEADER_BYTES: usize = 12;
const ADDRESS_QUESTION: [u8; 4] = [0, 1, 0, 1];
const NO_ERROR: u8 = 0;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;
/// A pointer to the question's name, its type and class, an hour to live, and four bytes of address.
const ANSWER_START: [u8; 12] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4];

#[derive(Default)]
pub struct Resolver {
    names: Vec<Name>,
    addresses: HashMap<Name, Ipv4Addr>,
    told: usize,
}

impl Resolver {
    pub fn name_of(&self, address: Ipv4Addr) -> Option<&Name> {
        self.names.get(usize::try_from(address.to_bits().checked_sub(FIRST_STAND_IN)?).ok()?)
    }

    /// The next stand-in that this has not returned before.
    pub fn news(&mut self) -> Option<(Ipv4Addr, &Name)> {
        let name = self.names.get(self.told)?;
        self.told += 1;
        Some((*self.addresses.get(name)?, name))
    }

    fn address_of(&mut self, name: Name) -> Option<Ipv4Addr> {
        if name.as_str().rsplit('.').next() == Some("localhost") {
            return Some(Ipv4Addr::LOCALHOST);
        }
        if !self.addresses.contains_key(&name) && self.names.len() < MAX_NAMES {
            self.addresses.insert(name.clone(), (FIRST_STAND_IN + u32::try_from(self.names.len()).ok()?).into());
            self.names.push(name.clone());
        }
        self.addresses.get(&name).copied()
    }

    /// Anything but a plain query with one question gets no answer.
    pub fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let (&[id_high, id_low, flags @ 0..8, _, 0, 1, ..], question) = query.split_first_chunk::<HEADER_BYTES>()?
        else {
            return None;
        };
        let (mut rest, mut labels) = (question, Vec::new());
        loop {
            match rest.split_off_first()? {
                0 => break,
                length @ 1..64 => labels.push(rest.split_off(..usize::from(*length))?),
                _ => return None,
            }
        }
        let wants_address = rest.split_off(..4)? == ADDRESS_QUESTION;
        let name = String::from_utf8(labels.join(&b'.')).ok().and_then(|text| text.parse::<Name>().ok());
        let (code, address) = match name.filter(|_| !labels.concat().contains(&b'.')) {
            None => (NO_SUCH_NAME, None),
            Some(_) if !wants_address => (NO_ERROR, None),
            Some(name) => self.address_of(name).map_or((SERVER_FAILURE, None), |address| (NO_ERROR, Some(address))),
        };
        // An authoritative response, from a server that offers recursion.
        let header = [id_high, id_low, 0x84 | (flags & 1), 0x80 | code, 0, 1, 0, address.is_some().into(), 0, 0, 0, 0];
        let answer = address.map(|address| [&ANSWER_START[..], &address.octets()].concat()).unwrap_or_default();
        Some([&header, question.get(..question.len() - rest.len())?, &answer].concat())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HEADER: [u8; 12] = [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];

    /// The response's code, and its address if it has one.
    fn ask(resolver: &mut Resolver, labels: &[&str], kind: u8) -> (u8, Option<Ipv4Addr>) {
        let name =
            labels.iter().flat_map(|label| [u8::try_from(label.len()).unwrap()].into_iter().chain(label.bytes()));
        let query: Vec<u8> = HEADER.into_iter().chain(name).chain([0, 0, kind, 0, 1]).collect();
        let response = resolver.answer(&query).unwrap();
        (response[3] & 0x0f, (response[7] == 1).then(|| Ipv4Addr::from(*response.last_chunk::<4>().unwrap())))
    }

    #[test]
    fn a_name_keeps_one_address_in_every_spelling() {
        let mut resolver = Resolver::default();
        let address = ask(&mut resolver, &["ok", "test"], 1).1.unwrap();
        assert_ne!(ask(&mut resolver, &["other", "test"], 1).1, Some(address));
        assert_eq!(ask(&mut resolver, &["OK", "Test"], 1).1, Some(address));
        assert_eq!(resolver.name_of(address).unwrap().as_str(), "ok.test");
        assert_eq!(ask(&mut resolver, &["ok", "test"], 28), (NO_ERROR, None));
        assert_eq!(ask(&mut resolver, &["app", "localhost"], 1).1, Some(Ipv4Addr::LOCALHOST));
        for odd in [&["ok.test"][..], &["ok\0", "test"], &["127", "1"], &[]] {
            assert_eq!(ask(&mut resolver, odd, 1), (NO_SUCH_NAME, None));
        }
    }

    #[test]
    fn the_table_has_a_ceiling_and_keeps_what_it_holds() {
        let mut resolver = Resolver::default();
        for index in 0..MAX_NAMES {
            resolver.address_of(format!("n{index}").parse().unwrap()).unwrap();
        }
        assert_eq!(ask(&mut resolver, &["more"], 1), (SERVER_FAILURE, None));
        assert_eq!(ask(&mut resolver, &["n0"], 1).1, Some(FIRST_STAND_IN.into()));
    }

    proptest! {
        #[test]
        fn an_answer_is_never_much_longer_than_its_query(question in prop::collection::vec(0..70u8, 0..200)) {
            let query = [&HEADER[..], &question].concat();
            prop_assert!(Resolver::default().answer(&query).is_none_or(|answer| answer.len() <= query.len() + 16));
        }
    }
}
