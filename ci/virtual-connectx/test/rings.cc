// Executing DEVX rings, and what must go wrong there.
#include "support.h"

namespace {

constexpr uint8_t kWrite = MLX5_OPCODE_RDMA_WRITE, kRead = MLX5_OPCODE_RDMA_READ, kWait = 0x0f, kDump = 0x23;
constexpr unsigned kNoAnswer = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
                   kBadRequest = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
                   kNoAccess = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, kBadWqe = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;

// Each process writes to the other, and reads the same bytes back.
void every_operation_between_processes() {
  constexpr uint32_t kSize = 300'001, kLanding = 304'000, kEcho = 608'000, kWords = 912'000;
  auto* addresses = reinterpret_cast<Address*>(pages(4096));
  auto* arrivals = reinterpret_cast<int*>(addresses + 2);
  const auto meet = [&](int round) {
    __atomic_add_fetch(arrivals, 1, __ATOMIC_SEQ_CST);
    await([&] { return __atomic_load_n(arrivals, __ATOMIC_SEQ_CST) >= 2 * round; });
  };
  const pid_t child = fork();
  const int rank = child == 0;
  Host host;
  Queue queue(host);
  for (unsigned i = 0; i < kSize; i++) host.data[i] = i % 251 + rank;
  addresses[rank] = queue.address(), meet(1);
  const uint32_t key = addresses[!rank].key;
  queue.connect(addresses[!rank]);
  queue.transfer(kWrite, key, kLanding, 0, kSize);
  queue.transfer(kRead, key, kLanding, kEcho, kSize);
  queue.post(kWrite, {0, kWords, key, 0, 0x80000003, 0x01020304, 0, 0});
  queue.post(MLX5_OPCODE_NOP, {});
  queue.post(kDump, {1, host.mr->lkey, 0, 0});
  CHECK(queue.finish() == 0);
  for (unsigned i = 0; i < 40; i++) queue.add(key, kWords + 8, 3, kWords + 16), CHECK(queue.finish() == 0);
  meet(2);
  for (unsigned i = 0; i < kSize; i++)
    CHECK(host.data[kLanding + i] == char(i % 251 + !rank) && host.data[kEcho + i] == host.data[i]);
  CHECK(host.word(kWords) == 0x030201 && host.word(kWords + 8) == 120 && host.word(kWords + 16) == 117);
  CHECK(counted("wqes") == 45 && counted("wqe_bytes") == 2 * kSize + 3 && counted("atomics") == 40 &&
        counted("violations") == 0);
  if (rank) return;
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  queue.transfer(kWrite, key, 0, 0, 8);
  CHECK(queue.finish() == kNoAnswer);
}

void doorbell_and_record() {
  Pair pair;
  Queue& queue = pair.first;
  queue.post(MLX5_OPCODE_NOP, {}), queue.write_record();
  CHECK(queue.stays_undone(0));
  queue.post(MLX5_OPCODE_NOP, {}), queue.ring();
  CHECK(queue.outcome(0) == 0 && queue.stays_undone(1) && queue.finish() == 0 && counted("doorbells") == 2 &&
        counted("blueflames") == 0);
  const uint32_t* wqe = queue.post(MLX5_OPCODE_NOP, {});
  queue.write_record();
  for (int i = 8; i--;)
    static_cast<volatile uint64_t*>(queue.uar->reg_addr)[i] = reinterpret_cast<const uint64_t*>(wqe)[i];
  CHECK(queue.outcome(2) == 0);
  await([] { return counted("blueflames") == 1; });
}

// The second queue's doorbell stands for one that has overwritten the first's.
void no_record() {
  Host host;
  const Changes recordless{{"create_qp", {{"qpc.send_dbr_mode", 1}}}};
  Queue first(host, recordless), second(host, recordless);
  first.connect(second.address()), second.connect(first.address());
  first.post(MLX5_OPCODE_NOP, {}), first.ring();
  await([] { return counted("violations") == 1; });
  CHECK(first.stays_undone(0));
  second.post(MLX5_OPCODE_NOP, {}), second.ring(0x600);
  CHECK(second.outcome(0) == 0 && first.outcome(0) == 0);
}

void waits() {
  Pair pair;
  pair.second.post(kWait, {0, 0, 1, pair.first.cqn}), pair.second.submit();
  pair.first.post(MLX5_OPCODE_NOP, {});
  CHECK(pair.first.finish() == 0 && pair.second.stays_undone(0));
  pair.first.post(MLX5_OPCODE_NOP, {});
  CHECK(pair.first.finish() == 0 && pair.second.outcome(0) == 0);
}

void overfull_ring() {
  Pair pair;
  pair.first.posted = Queue::kDepth + 1, pair.first.submit();
  await([&] { return pair.first.state() == IBV_QPS_ERR; });
  CHECK(counted("violations") == 1);
}

void overrun() {
  Pair pair(Changes{{"create_cq", {{"cq_context.oi", 0}}}});
  for (unsigned i = 0; i < Queue::kDepth; i++) pair.first.post(MLX5_OPCODE_NOP, {}), CHECK(pair.first.finish() == 0);
  pair.first.post(MLX5_OPCODE_NOP, {}), pair.first.submit();
  await([&] { return pair.first.state() == IBV_QPS_ERR; });
  CHECK(!pair.first.done(Queue::kDepth));
}

void deaf() {
  Pair pair;
  pair.first.post(MLX5_OPCODE_NOP, {}), pair.first.submit(), pair.second.post(MLX5_OPCODE_NOP, {});
  CHECK(pair.second.finish() == 0 && pair.first.stays_undone(0));
}

void broken() {
  Pair pair;
  auto* channel = mlx5dv_devx_create_event_channel(pair.host.context, {});
  uint16_t catastrophic = 5;
  CHECK(mlx5dv_devx_subscribe_devx_event(channel, pair.second.qp, 2, &catastrophic, 77) == 0);
  pair.first.post(MLX5_OPCODE_NOP, {}), pair.first.post(MLX5_OPCODE_NOP, {});
  CHECK(pair.first.finish() == 0x14 && pair.first.outcome(0) == 0 && virtual_connectx_break(0) == 1 &&
        pair.second.state() == IBV_QPS_ERR);
  uint64_t event[9];
  CHECK(mlx5dv_devx_get_event(channel, reinterpret_cast<mlx5dv_devx_async_event_hdr*>(event), sizeof event) == 72 &&
        event[0] == 77);
}

void big_endian_atomics() {
  Pair pair;
  pair.first.add(pair.key, 0, 1, 8);
  CHECK(pair.first.finish() == 0 && pair.host.word(0) == htobe64(1));
}

struct BadWork {
  const char* name;
  unsigned syndrome;
  std::function<void(Pair&)> post;
  Changes changes = {};
  const char* variables = "";
};

void good_write(Pair& pair) { pair.first.transfer(kWrite, pair.key, 0, 8, 8); }
uint32_t key_for(Pair& pair, ibv_pd* pd, unsigned access) {
  return ibv_reg_mr_iova2(pd, pair.host.data, kData, 0, access)->rkey;
}
Changes route(const std::string& field, uint64_t value) { return {{"init2rtr_qp", {{"qpc." + field, value}}}}; }

const BadWork kBadWork[] = {
    {"a swapped remote key", kNoAccess, [](Pair& p) { p.first.transfer(kWrite, htobe32(p.key), 0, 8, 8); }},
    {"a write past the end", kNoAccess, [](Pair& p) { p.first.transfer(kWrite, p.key, kData - 7, 8, 8); }},
    {"another domain's key", kNoAccess,
     [](Pair& p) { p.first.transfer(kWrite, key_for(p, ibv_alloc_pd(p.host.context), kAllAccess), 0, 8, 8); }},
    {"a region without atomic access", kNoAccess,
     [](Pair& p) { p.first.add(key_for(p, p.host.pd, kAllAccess & ~IBV_ACCESS_REMOTE_ATOMIC), 0, 1, 8); }},
    {"an unaligned add", kBadRequest, [](Pair& p) { p.first.add(p.key, 4, 1, 16); }},
    {"a source past the end", MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
     [](Pair& p) { p.first.transfer(kWrite, p.key, 0, kData - 7, 8); }},
    {"a byte count of 0", MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
     [](Pair& p) { p.first.transfer(kWrite, p.key, 0, 8, 0); }},
    {"a long message", MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, good_write, route("log_msg_max", 0)},
    {"an unknown opcode", kBadWqe, [](Pair& p) { p.first.post(0x7e, {}); }},
    {"a short add", kBadWqe, [](Pair& p) { p.first.transfer(MLX5_OPCODE_ATOMIC_FA, p.key, 0, 8, 8); }},
    {"too much inline data", kBadWqe, [](Pair& p) { p.first.post(kWrite, {0, 0, p.key, 0, 0x8000000d, 1, 1, 1}); }},
    {"a wrong index", kBadWqe, [](Pair& p) { p.first.post(MLX5_OPCODE_NOP, {})[0] = htobe32(16 << 8); }},
    {"a wait for no queue", kBadWqe, [](Pair& p) { p.first.post(kWait, {0, 0, 0, 1}); }},
    {"a send without a receive queue", kBadRequest, [](Pair& p) { p.first.post(MLX5_OPCODE_SEND, {}); }},
    {"another MTU", kBadRequest, good_write, route("mtu", 4)},
    {"a wrong queue pair number", kNoAnswer, good_write, route("remote_qpn", 1)},
    {"a wrong LID", kNoAnswer, good_write, route("primary_address_path.rlid", 1)},
    {"a wrong MAC", kNoAnswer, good_write, route("primary_address_path.rmac_47_32", 1), "LINK=roce"},
    {"a wrong PSN", kNoAnswer, good_write, {{"rtr2rts_qp", {{"qpc.next_send_psn", 0}}}}},
};

void missing_right() {
  Pair pair(Changes{{"rst2init_qp", {{"qpc.rwe", 0}}}, {"init2rtr_qp", {{"qpc.rwe", 1}}}});
  pair.second.transfer(kWrite, pair.key, 0, 8, 8);
  CHECK(pair.second.finish() == kBadRequest && pair.first.state() == IBV_QPS_ERR);
}

}  // namespace

void add_ring_tests() {
  for (const BadWork& bad : kBadWork)
    tests.push_back({bad.name, bad.variables, [bad] {
                       Pair pair(bad.changes);
                       pair.host.word(8) = 1;
                       bad.post(pair), good_write(pair);
                       CHECK(pair.first.finish() == MLX5_CQE_SYNDROME_WR_FLUSH_ERR &&
                             pair.first.outcome(0) == bad.syndrome);
                       CHECK(pair.first.state() == IBV_QPS_ERR && pair.host.word(0) == 0 && counted("wqes") == 0);
                     }});
  tests.insert(tests.end(),
               {{"every operation between processes", "LINK=infiniband", every_operation_between_processes},
                {"every operation between processes", "LINK=roce", every_operation_between_processes},
                {"the doorbell and its record", "", doorbell_and_record},
                {"no record", "", no_record},
                {"waits", "", waits},
                {"an overfull ring", "", overfull_ring},
                {"an overrun", "", overrun},
                {"a right that no mask names", "", missing_right},
                {"a deaf queue", "DEAF=1", deaf},
                {"broken on request", "BREAK=2:0x14", broken},
                {"big-endian atomics", "WITHOUT=host-endian-atomics", big_endian_atomics}});
}
