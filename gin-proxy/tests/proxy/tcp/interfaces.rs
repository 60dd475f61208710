//! The choice of interfaces, from a made-up list. Nothing here opens a socket.

use warpwire_proxy::transport::tcp::{Interface, InterfaceFilter};

const MACHINE: [(&str, &str); 7] = [
    ("lo", "::1"),
    ("lo", "127.0.0.1"),
    ("eth0", "2001:db8::1"),
    ("eth0", "192.0.2.1"),
    ("eth01", "192.0.2.129"),
    ("docker0", "198.51.100.1"),
    ("ib0", "203.0.113.1"),
];

/// The chosen addresses, as indices into the list.
fn choose(filter: &str, one_machine: bool) -> Result<Vec<usize>, String> {
    let all = MACHINE
        .map(|(name, address)| Interface { name: name.into(), address: address.parse().unwrap() });
    let chosen = filter.parse::<InterfaceFilter>()?.choose(&all, one_machine);
    let index = |chosen: &Interface| all.iter().position(|known| known == chosen).unwrap();
    Ok(chosen.map_err(|cause| cause.to_string())?.iter().map(index).collect())
}

#[test]
fn by_default_one_machine_uses_loopback_and_several_prefer_infiniband_to_bridges() {
    assert_eq!(choose("", true).unwrap(), [1, 0]);
    assert_eq!(choose("", false).unwrap(), [6, 3, 4, 2, 5, 1, 0]);
}

#[test]
fn names_prefixes_and_subnets_choose_in_their_order() {
    let cases: [(&str, &[usize]); 8] = [
        ("eth0", &[3, 2]),
        ("eth*", &[3, 4, 2]),
        (" ib0 , eth0,", &[6, 3, 2]),
        ("missing,ib0", &[6]),
        ("192.0.2.128/25", &[4]),
        ("2001:db8::/32,192.0.2.0/24", &[2, 3, 4]),
        ("203.0.113.1,::1", &[6, 0]),
        ("eth01,eth*", &[4, 3, 2]),
    ];
    for (filter, expected) in cases {
        assert_eq!(choose(filter, false).unwrap(), expected, "{filter}");
        assert_eq!(choose(filter, true).unwrap(), expected, "{filter}");
    }
}

#[test]
fn an_exclusion_wins_wherever_it_stands() {
    assert_eq!(choose("^docker*,^lo", false).unwrap(), [6, 3, 4, 2]);
    assert_eq!(choose("^192.0.2.0/25,eth*", false).unwrap(), [4, 2]);
    assert_eq!(choose("eth*,^eth0", false).unwrap(), [4]);
}

#[test]
fn no_match_lists_what_exists() {
    for filter in ["eth", "10.0.0.0/8", "ib0,^ib*"] {
        let error = choose(filter, false).unwrap_err();
        assert!(MACHINE.iter().all(|(name, address)| error.contains(&format!("{name} {address}"))));
    }
}

#[test]
fn a_malformed_subnet_is_named() {
    for subnet in ["192.0.2.0/33", "eth0/1"] {
        assert_eq!(choose(subnet, false), Err(format!("`{subnet}` is no subnet")));
    }
}

#[test]
fn one_machine_without_loopback_uses_the_rest() {
    assert_eq!(choose("^docker*,^lo", true).unwrap(), [6, 3, 4, 2]);
    assert_eq!(choose("^127.0.0.1", true).unwrap(), [0]);
}
