use super::*;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Trees joined by perfect links, with what each has told its own rank.
struct Forest {
    trees: Vec<Tree>,
    told: Vec<Vec<Message>>,
    /// The length of each message between two ranks.
    lengths: Vec<usize>,
    start: Instant,
    now: Instant,
    /// A rank that does nothing, and to which nothing is delivered.
    frozen: Option<usize>,
}

impl Forest {
    fn new(ranks: usize) -> Self {
        let trees = (0..ranks).map(|rank| Tree::new(rank, ranks, TIMEOUT)).collect();
        let told = vec![Vec::new(); ranks];
        let start = Instant::now();
        Self { trees, told, lengths: Vec::new(), start, now: start, frozen: None }
    }

    fn arrive(&mut self, rank: usize, step: &str) {
        self.bring(rank, step, Ok(Some(vec![rank as u8])));
    }

    fn bring(&mut self, rank: usize, step: &str, brought: Result<Option<Vec<u8>>, String>) {
        let message = Message::Arrived(Arrivals::of_rank(rank, step, brought));
        self.trees[rank].receive(rank, message, self.now);
        self.settle();
    }

    /// Lets `time` pass, with each rank acting when it says that it is due.
    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            let running = (0..self.trees.len()).filter(|&rank| self.frozen != Some(rank));
            let next = running.filter_map(|rank| Some((self.trees[rank].due()?, rank))).min();
            let Some((due, rank)) = next.filter(|&(due, _)| due <= end) else { break };
            self.now = due;
            self.trees[rank].check_time(due);
            self.settle();
        }
        self.now = end;
    }

    fn settle(&mut self) {
        while let Some(from) = self.trees.iter().position(|tree| !tree.outbox.is_empty()) {
            self.pass_one(from);
        }
        for from in 0..self.trees.len() {
            for (to, notice) in self.trees[from].take_notices() {
                if self.frozen != Some(to) {
                    self.trees[to].take_notice(notice, self.now);
                    self.trees[from].notified(to);
                    self.settle();
                }
            }
        }
    }

    /// Returns the first rank from `turn` on that has a message to send.
    fn next_sender(&self, turn: Option<u8>) -> Option<usize> {
        let (first, ranks) = (turn.map_or(0, usize::from), self.trees.len());
        (first..first + ranks).map(|it| it % ranks).find(|&it| !self.trees[it].outbox.is_empty())
    }

    fn pass_one(&mut self, from: usize) {
        match self.trees[from].outbox.remove(0) {
            (to, _) if self.frozen == Some(to) => {}
            (to, Message::Informed) if to == from => {}
            (to, message) if to == from => self.told[to].push(message),
            (to, message) => {
                self.lengths.push(postcard::to_stdvec(&message).unwrap().len());
                self.trees[to].receive(from, message, self.now);
            }
        }
    }

    /// Asserts that every other rank has failed and may show that, with a cause that names only `culprit`.
    #[track_caller]
    fn all_blame(&self, culprit: usize) {
        for rank in (0..self.trees.len()).filter(|&rank| rank != culprit) {
            let Some(Message::Failed(cause)) = self.told[rank].last() else {
                panic!("rank {rank} was told {:?}", self.told[rank]);
            };
            let number = |text: &str| text.split([' ', ',']).next().unwrap().parse() == Ok(culprit);
            assert!(
                cause.starts_with("rank ") && cause.split("rank ").skip(1).all(number),
                "{cause}"
            );
            assert!(!self.trees[rank].is_spreading());
        }
    }

    fn all_were_told(&self, expected: Message) {
        assert_eq!(self.told, vec![vec![expected]; self.trees.len()]);
    }
}

#[test]
fn every_rank_gets_every_contribution_however_late_some_are() {
    for (ranks, pause_after) in (1..20).flat_map(|ranks| (0..ranks).map(move |it| (ranks, it))) {
        let mut forest = Forest::new(ranks);
        (pause_after..ranks).for_each(|rank| forest.arrive(rank, "step"));
        forest.run_for(TIMEOUT / 2);
        (0..pause_after).for_each(|rank| forest.arrive(rank, "step"));
        let all = (0..ranks as u8).map(|rank| vec![rank]).collect();
        forest.all_were_told(Message::Finished(Ok(all)));
    }
}

#[test]
fn an_agreement_is_one_short_message_each_way_on_each_connection() {
    let mut forest = Forest::new(1024);
    (0..1024).for_each(|rank| forest.bring(rank, "step", Ok(None)));
    forest.all_were_told(Message::Finished(Ok(Vec::new())));
    assert_eq!(forest.lengths.len(), 2 * 1023);
    assert_eq!(forest.lengths.iter().max(), Some(&12));
}

#[test]
fn all_get_the_error_of_the_lowest_rank_that_has_one() {
    let mut forest = Forest::new(20);
    for rank in (0..20).rev() {
        let error = [17, 4, 9].contains(&rank).then(|| format!("error {rank}"));
        forest.bring(rank, "step", error.map_or(Ok(None), Err));
    }
    forest.all_were_told(Message::Finished(Err((4, "error 4".to_owned()))));
}

#[test]
fn late_ranks_are_named_to_all_wherever_they_are() {
    for (one, other) in (0..12).flat_map(|one| (one + 1..12).map(move |other| (one, other))) {
        let mut forest = Forest::new(12);
        let on_time = (0..12).filter(|rank| ![one, other].contains(rank));
        on_time.for_each(|rank| forest.arrive(rank, "registration"));
        forest.run_for(TIMEOUT + 4 * HOLD);
        forest.all_were_told(Message::Failed(format!(
            "rank {one}, rank {other} did not arrive at registration within 5s (GENEVER_TIMEOUT)"
        )));
    }
}

/// The rank freezes before it arrives, after it has arrived, or after that has been passed on.
#[test]
fn a_frozen_rank_is_the_only_one_named_wherever_it_is_and_whenever_it_freezes() {
    for (frozen, early) in (0..16).flat_map(|frozen| (0..16).map(move |early| (frozen, early))) {
        for pause in [Duration::ZERO, 4 * HOLD, TIMEOUT / 2] {
            let mut forest = Forest::new(16);
            (0..early).for_each(|rank| forest.arrive(15 - rank, "step"));
            forest.run_for(pause);
            forest.frozen = Some(frozen);
            let running = (0..16).filter(|&rank| rank != frozen);
            let others = running.clone().filter(|&rank| rank < 16 - early);
            others.for_each(|rank| forest.arrive(rank, "step"));
            forest.run_for(4 * HOLD);
            // A rank that had done its part holds up the next step.
            for rank in running {
                if !forest.told[rank].is_empty() {
                    forest.arrive(rank, "next");
                }
            }
            forest.run_for(TIMEOUT + Duration::from_secs(1));
            forest.all_blame(frozen);
        }
    }
}

#[test]
fn a_rank_that_resumes_just_within_the_timeout_is_waited_for() {
    let mut forest = Forest::new(7);
    (0..7).filter(|&rank| rank != 1).for_each(|rank| forest.arrive(rank, "step"));
    forest.run_for(TIMEOUT - HOLD);
    forest.arrive(1, "step");
    forest.run_for(2 * TIMEOUT);
    forest.all_were_told(Message::Finished(Ok((0..7).map(|rank| vec![rank]).collect())));
}

#[test]
fn a_failure_gets_past_a_frozen_rank() {
    for (frozen, finder) in (0..12).flat_map(|frozen| (0..12).map(move |it| (frozen, it))) {
        if finder != frozen {
            let mut forest = Forest::new(12);
            forest.frozen = Some(frozen);
            forest.trees[finder].fail(format!("rank {frozen} is at fault"), forest.now);
            forest.settle();
            forest.run_for(Duration::from_secs(1));
            forest.all_blame(frozen);
        }
    }
}

#[test]
fn an_end_that_follows_a_failed_step_comes_after_that_cause() {
    let mut forest = Forest::new(3);
    [Ok(None), Ok(None), Err("no memory".to_owned())]
        .into_iter()
        .enumerate()
        .for_each(|(rank, brought)| forest.bring(rank, "step", brought));
    forest.trees[1].disconnected(0, "reset", forest.now);
    forest.settle();
    let Message::Failed(cause) = &forest.told[1][1] else { panic!("{:?}", forest.told) };
    assert!(cause.starts_with("step failed on rank 2: no memory; after that, rank 0 is gone"));
}

#[test]
fn ranks_at_different_steps_are_told_so() {
    let mut forest = Forest::new(3);
    forest.arrive(2, "one");
    forest.arrive(1, "another");
    forest.all_were_told(Message::Failed("rank 1 is at another, but rank 2 is at one".to_owned()));
}

#[test]
fn an_exit_matters_only_after_the_timeout_or_at_the_next_step() {
    let mut forest = Forest::new(7);
    let start = forest.start;
    forest.trees[2].receive(5, Message::Exiting(0), start);
    forest.trees[2].disconnected(5, "closed", start);
    forest.settle();
    assert_eq!(forest.trees[3].check_time(start + TIMEOUT / 2), None);
    assert!(forest.trees[3].check_time(start + TIMEOUT).unwrap().starts_with("rank 5 exited"));
    assert!(forest.told.iter().all(Vec::is_empty));
    forest.arrive(4, "step");
    forest.all_were_told(Message::Failed("rank 5 has exited, and rank 4 is at step".to_owned()));
}

#[test]
fn a_rank_that_closes_is_named_to_one_that_already_waits_wherever_they_are() {
    let pairs = (0..7).flat_map(|waiter| (0..7).map(move |leaver| (waiter, leaver)));
    for (waiter, leaver) in pairs.filter(|(waiter, leaver)| waiter != leaver) {
        let mut forest = Forest::new(7);
        forest.arrive(waiter, "step");
        forest.trees[leaver].leave();
        forest.settle();
        let cause = format!("rank {leaver} has closed the group, and rank {waiter} is at step");
        assert_eq!(forest.told[waiter], [Message::Failed(cause)]);
    }
}

proptest::proptest! {
    #[test]
    fn no_rank_shows_a_failure_before_all_have_its_cause(finder in 0..11_usize, turns: Vec<u8>) {
        let (mut forest, mut turns) = (Forest::new(11), turns.into_iter());
        forest.trees[finder].fail("cause".to_owned(), forest.now);
        while let Some(from) = forest.next_sender(turns.next()) {
            forest.pass_one(from);
            let any_shows = forest.trees.iter().any(|tree| tree.is_informed);
            assert!(!any_shows || forest.trees.iter().all(Tree::is_doomed));
        }
        assert!(forest.trees.iter().all(|tree| tree.is_informed));
    }

    #[test]
    fn word_of_closing_never_overtakes_the_last_result(turns: Vec<u8>) {
        let (mut forest, mut turns) = (Forest::new(7), turns.into_iter());
        (1..7).for_each(|rank| forest.arrive(rank, "step"));
        let last = Message::Arrived(Arrivals::of_rank(0, "step", Ok(Some(vec![0]))));
        forest.trees[0].receive(0, last, forest.start);
        while let Some(from) = forest.next_sender(turns.next()) {
            forest.pass_one(from);
            if forest.told[from].len() == 1 && !forest.trees[from].is_over {
                forest.trees[from].leave();
            }
        }
        forest.all_were_told(Message::Finished(Ok((0..7).map(|rank| vec![rank]).collect())));
    }
}

#[test]
fn only_an_unannounced_end_is_a_fault() {
    let mut forest = Forest::new(7);
    forest.trees[2].receive(5, Message::Leaving, forest.start);
    forest.trees[2].disconnected(5, "closed", forest.start);
    forest.settle();
    assert!(forest.told.iter().all(Vec::is_empty));
    forest.trees[2].disconnected(6, "reset", forest.start);
    forest.settle();
    forest.all_were_told(Message::Failed(
        "rank 6 is gone: rank 2 lost its connection to it (reset)".to_owned(),
    ));
}
