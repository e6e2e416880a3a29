//! Users inside a sandbox: how one is named, and what `/etc/passwd` and `/etc/group` make of that.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::BadValue;
use crate::plan::Ids;

/// A sandbox with all users has the ids below this.
pub const ID_COUNT: u32 = 65_536;
const ROOT: &str = "root";

/// `USER` or `USER:GROUP`, each a name or a number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    name: String,
    group: Option<String>,
}

/// What a process needs in order to be a user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub ids: Ids,
    pub groups: Vec<u32>,
    pub name: String,
    pub home: String,
}

impl Account {
    pub fn root() -> Self {
        Self { ids: Ids::ROOT, groups: Vec::new(), name: ROOT.into(), home: "/root".into() }
    }
}

/// The lines that have a name, and an id in their third field.
fn records(table: &str) -> impl Iterator<Item = (&str, u32, Vec<&str>)> {
    table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        Some((*fields.first()?, fields.get(2)?.parse().ok()?, fields))
    })
}

impl User {
    pub fn root() -> Self {
        Self { name: ROOT.into(), group: None }
    }

    /// Whether it is known without a table.
    pub fn is_root(&self) -> bool {
        [Some(&self.name), self.group.as_ref()].into_iter().flatten().all(|part| part == ROOT || part == "0")
    }

    /// As for a container, a number needs no entry, and then has root's group.
    pub fn resolve(&self, passwd: &str, group: &str) -> Result<Account, BadValue> {
        let number = |text: &str| if text == ROOT { Some(0) } else { text.parse::<u32>().ok() };
        let unknown = |what: &str, name: &str, table: &str| {
            BadValue::new(
                format!("the sandbox has no {what} {name}"),
                format!("name one from its {table}, or a number"),
            )
        };
        let entry = records(passwd).find(|(name, uid, _)| *name == self.name || Some(*uid) == number(&self.name));
        let mut account = match (entry, number(&self.name)) {
            (Some((name, uid, fields)), _) => Account {
                ids: Ids { uid, gid: fields.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0) },
                groups: Vec::new(),
                name: name.into(),
                home: fields.get(5).filter(|home| home.starts_with('/')).unwrap_or(&"/").to_string(),
            },
            (None, Some(0)) => Account::root(),
            (None, Some(uid)) => {
                Account { ids: Ids { uid, gid: 0 }, groups: Vec::new(), name: self.name.clone(), home: "/".into() }
            }
            (None, None) => return Err(unknown("user", &self.name, "/etc/passwd")),
        };
        if let Some(wanted) = &self.group {
            let listed = records(group).find(|(name, ..)| name == wanted).map(|(_, gid, _)| gid);
            account.ids.gid = listed.or(number(wanted)).ok_or_else(|| unknown("group", wanted, "/etc/group"))?;
        } else {
            let is_member =
                |fields: &[&str]| fields.get(3).is_some_and(|all| all.split(',').any(|it| it == account.name));
            let groups = records(group).filter(|(_, gid, fields)| *gid < ID_COUNT && is_member(fields));
            account.groups = groups.map(|(_, gid, _)| gid).collect();
        }
        if account.ids.uid.max(account.ids.gid) >= ID_COUNT {
            return Err(BadValue::new(format!("user {self} has an id above {}", ID_COUNT - 1), "choose another user"));
        }
        Ok(account)
    }
}

impl FromStr for User {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (name, group) =
            text.trim().split_once(':').map_or((text.trim(), None), |(name, group)| (name, Some(group)));
        let is_name = |part: &str| {
            (1..=64).contains(&part.len()) && part.chars().all(|it| it.is_ascii_alphanumeric() || "._-$@".contains(it))
        };
        if !is_name(name) || !group.is_none_or(is_name) {
            return Err(BadValue::new(
                format!("{text:?} is not a user"),
                "write USER or USER:GROUP, by name or number",
            ));
        }
        Ok(Self { name: name.into(), group: group.map(Into::into) })
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.group {
            Some(group) => write!(f, "{}:{group}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(user: &str) -> Result<(u32, u32, Vec<u32>, String), String> {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\nada:x:1000:1001::/home/ada:/bin/sh\nbig:x:70000:1::/:\n";
        let account = user.parse::<User>().and_then(|user| user.resolve(passwd, "staff:x:50:bo,ada\nadam:x:7:adam\n"));
        account.map(|it| (it.ids.uid, it.ids.gid, it.groups, it.home)).map_err(|bad| bad.to_string())
    }

    #[test]
    fn names_and_numbers_mean_what_they_do_in_a_container() {
        assert_eq!(resolve("ada"), Ok((1000, 1001, vec![50], "/home/ada".into())));
        assert_eq!(resolve("1000"), resolve("ada"));
        assert_eq!(resolve("ada:staff"), Ok((1000, 50, vec![], "/home/ada".into())));
        assert_eq!(resolve("7:8"), Ok((7, 8, vec![], "/".into())));
        for (user, cause) in [("eve", "no user eve"), ("ada:none", "no group"), ("big", "above"), ("a b", "not a user")]
        {
            assert!(resolve(user).unwrap_err().contains(cause), "{user}");
        }
    }
}
