//! Who shares a host.

use genever_transport::{Group, Link, LinkChoice, Listener, Settings, Space, devices};

use crate::support::{
    NOBODY, connect, connect_across, exchange_stores, expect_unmapped, hosts, job, on_host, others,
};

#[test]
fn host_ids_make_hosts_and_every_queue_keeps_the_forced_link() {
    const HOSTS: [usize; 6] = [0, 1, 0, 2, 1, 0];
    job(6).on_a_network().run(|rank| {
        let group = connect(rank, &on_host(rank, "babcab"));
        assert_eq!(hosts(&group), HOSTS);
        assert_eq!(exchange_stores(&group), others(&group, |peer| HOSTS[peer] == HOSTS[rank.me]));
        assert_eq!(Vec::from_iter(group.links().map(|link| link.to_string())), [rank.link()]);

        let owned = group.allocate_window(8).unwrap();
        group.map_window(owned.window()).unwrap();
        assert!((0..6).all(|peer| group.mapped_address(owned.window(), peer).is_none()));
    });
}

#[test]
fn a_link_that_is_forced_on_one_host_carries_everything() {
    job(3).on_a_network().run(|rank| {
        for settings in [Settings::from_environment().unwrap(), on_host(rank, "aaa")] {
            let group = connect(rank, &settings);
            assert_eq!(hosts(&group), [0, 1, 2]);
            assert_eq!(exchange_stores(&group), NOBODY);
        }
    });
}

#[test]
fn a_group_within_one_host_of_a_larger_job_is_mapped() {
    job(2).on_a_network().run(|rank| {
        assert_eq!(hosts(&connect(rank, &on_host(rank, "ab"))), [0, 1]);
        let group = connect(rank, &on_host(rank, "aa"));
        assert_eq!(hosts(&group), [0, 0]);
        assert_eq!(exchange_stores(&group), [rank.me ^ 1]);
    });
}

#[test]
fn without_host_ids_real_hosts_are_found() {
    job(4).on_a_network().run(|rank| {
        let forced = Settings::from_environment().unwrap();
        for link in [forced.link, LinkChoice::Auto] {
            let group = connect_across(rank, &Settings { link, ..forced.clone() }, |peer| peer % 2);
            assert_eq!(hosts(&group), [0, 1, 0, 1]);
            assert_eq!(exchange_stores(&group), [rank.me ^ 2]);
        }
    });
}

#[test]
fn auto_and_local_ignore_host_ids() {
    job(3).once().run(|rank| {
        for link in [LinkChoice::Auto, LinkChoice::Local] {
            let group = connect(rank, &Settings { link, ..on_host(rank, "aab") });
            assert_eq!(hosts(&group), [0; 3]);
            assert_eq!(Vec::from_iter(group.links()), [Link::Local]);
            assert_eq!(exchange_stores(&group), others(&group, |_| true));
        }
    });
}

#[test]
fn ranks_with_one_host_id_on_two_machines_are_not_mapped() {
    job(4).on_a_network().run(|rank| {
        let group = connect_across(rank, &on_host(rank, "aaab"), |peer| peer / 2);
        assert_eq!(hosts(&group), [0, 0, 0, 1]);
        assert_eq!(exchange_stores(&group), [&[1][..], &[0], &[], &[]][rank.me]);
        if rank.me < 2 {
            expect_unmapped(2, "NCCL_HOSTID");
        }
    });
}

#[test]
fn threads_can_play_hosts() {
    let interfaces = Some("=lo".to_owned());
    let settings = Settings { link: LinkChoice::Tcp, interfaces, ..Settings::default() };
    let device = &devices(&settings).unwrap()[0];
    let listeners = [(); 4].map(|()| Listener::new(device).unwrap());
    let handles = &listeners.each_ref().map(Listener::handle);
    std::thread::scope(|scope| {
        for (rank, listener) in listeners.into_iter().enumerate() {
            let settings = settings.clone().with_host_id((rank / 2).to_string());
            scope.spawn(move || {
                let group =
                    Group::connect(listener, handles, rank, &Space::host(), &settings, &|| false);
                assert_eq!(exchange_stores(&group.unwrap()), [rank ^ 1]);
            });
        }
    });
}
