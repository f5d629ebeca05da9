//! The order in which to try a peer's addresses.

use std::net::{IpAddr, SocketAddr};

use crate::LocalAddress;
use crate::local::is_link_local;

/// Where to dial a peer that listens on `theirs`, best first. Any of these may lead to some other
/// process, so the caller must check who answers.
///
/// Addresses in one of our subnets come first, and otherwise the peer's own order holds. One that
/// this host has too, as every host has `docker0`'s, hardly leads to another node.
pub fn routes(ours: &[LocalAddress], theirs: &[SocketAddr], is_same_node: bool) -> Vec<SocketAddr> {
    let mut routes = Vec::new();
    for address in theirs {
        if is_link_local(address.ip()) {
            let links = ours.iter().filter(|own| is_link_local(own.ip));
            routes.extend(links.map(|own| own.scoped(address.ip(), address.port())));
        } else {
            routes.push(*address);
        }
    }
    routes.sort_by_key(|address| {
        let ip = address.ip();
        let leads_back = !is_same_node && ours.iter().any(|own| own.ip == ip);
        (ip.is_loopback(), leads_back, !ours.iter().any(|own| is_in_subnet(ip, own)))
    });
    routes
}

fn is_in_subnet(ip: IpAddr, own: &LocalAddress) -> bool {
    let common_bits = match (ip, own.ip) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_bits >= own.prefix_len.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::local::tests::host;

    fn order(ours: &[&str], theirs: &[&str]) -> Vec<String> {
        let theirs: Vec<_> = theirs.iter().map(|address| address.parse().unwrap()).collect();
        routes(&host(ours), &theirs, false).iter().map(SocketAddr::to_string).collect()
    }

    #[test]
    fn a_shared_subnet_comes_first_and_our_own_addresses_last() {
        let ours = ["eth0 10.0.0.1/24", "docker0 172.17.0.1/16", "lo 127.0.0.1/8"];
        let theirs = ["127.0.0.1:4", "172.17.0.1:3", "10.0.1.2:2", "10.0.0.2:1"];
        assert_eq!(order(&ours, &theirs), ["10.0.0.2:1", "10.0.1.2:2", "172.17.0.1:3", "127.0.0.1:4"]);
    }

    #[test]
    fn a_link_local_address_is_tried_on_each_of_our_links() {
        let ours = ["eth0 fe80::1/64", "eth1 fe80::2/64", "lo ::1/128"];
        assert_eq!(order(&ours, &["[fe80::9%7]:1"]), ["[fe80::9%1]:1", "[fe80::9%2]:1"]);
    }
}
