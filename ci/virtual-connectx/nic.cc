// The NIC's thread. It alone writes registered memory, so fetch-adds never race with each other.
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "objects.h"

namespace connectx {
namespace {

using namespace std::chrono_literals;

bool exiting;
pid_t nic_process;

[[noreturn]] void run_nic() {
  prctl(PR_SET_NAME, "virtual-nic");
  prctl(PR_SET_TIMERSLACK, 1000);
  big_lock().lock();
  for (Clock::time_point last_busy = Clock::now(); !exiting;) {
    bool busy = receive_packets(), must_poll = false;
    for (Qp* qp : queue_pairs()) {
      if (qp->uar && qp == qp->uar->queues.front()) busy |= listen(*qp->uar);
      if (qp->uar) busy |= look_for_lost_doorbells(*qp) | fetch(*qp);
      busy |= serve(*qp) | advance(*qp);
      must_poll |= qp->uar || !qp->inbox.empty() || !qp->sends.empty();
    }
    flush_packets();
    // A store to a doorbell register wakes nobody. The longer nothing happens, the rarer the looks.
    const auto now = Clock::now();
    if (busy) last_busy = now;
    await_packets(busy ? 0ns : must_poll ? std::clamp<std::chrono::nanoseconds>((now - last_busy) / 8, 20us, 2ms) : 1s);
  }
  big_lock().unlock();
  for (;;) pause();
}

void stop_nic() {
  // A forked child has no NIC.
  if (getpid() != nic_process || !big_lock().try_lock_for(2s)) return;
  exiting = true;
  flush_packets();
  report_leaks(nullptr);
  big_lock().unlock();
}

}  // namespace

void start_nic() {
  if (std::exchange(nic_process, getpid())) return;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(run_nic).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  atexit(stop_nic);
}

}  // namespace connectx
