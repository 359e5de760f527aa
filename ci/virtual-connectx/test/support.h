// A small DEVX and verbs client, whose every step a test can get wrong. Each test is a process.
#pragma once

#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

extern "C" {
int64_t virtual_connectx_count(const char* name);
int virtual_connectx_break(uint32_t number);
bool virtual_connectx_field(const char* name, unsigned* offset, unsigned* bits);
}

#define CHECK(condition) \
  ((condition) ? void() : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

struct Test {
  std::string name, variables;  // NAME=VALUE words, less VIRTUAL_CONNECTX_
  std::function<void()> body;
};
inline std::vector<Test> tests;

inline int64_t counted(const char* name) { return virtual_connectx_count(name); }

inline void await(const std::function<bool()>& condition) {
  const auto start = std::chrono::steady_clock::now();
  for (; !condition(); usleep(100)) CHECK(std::chrono::steady_clock::now() - start < std::chrono::seconds(30));
}

using Values = std::map<std::string, uint64_t>;

struct Mailbox {
  std::string layout;
  std::vector<uint8_t> bytes;
  explicit Mailbox(std::string name) : layout(name), bytes(locate(name).second / 8) {}

  static std::pair<unsigned, unsigned> locate(const std::string& name) {
    unsigned offset, bits;
    CHECK(virtual_connectx_field(name.c_str(), &offset, &bits));
    return {offset, bits};
  }
  void set(const std::string& name, uint64_t value) {
    const auto [offset, bits] = locate(layout + "." + name);
    for (unsigned bit = offset + bits; bit-- > offset; value >>= 1) bytes[bit / 8] |= (value & 1) << (7 - bit % 8);
  }
  uint64_t get(const std::string& name) const {
    const auto [offset, bits] = locate(layout + "." + name);
    uint64_t value = 0;
    for (unsigned bit = offset; bit < offset + bits; bit++) value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    return value;
  }
  uint8_t* at(const std::string& name) { return &bytes[locate(layout + "." + name).first / 8]; }
};

inline char* pages(size_t size) {
  return static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

constexpr unsigned kAllAccess =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
constexpr size_t kData = 1 << 20;

struct Address {
  uint16_t lid;
  ibv_gid gid;
  uint32_t qp, key;
};

// An open device with a zero-based region.
struct Host {
  ibv_context* context = ibv_open_device(ibv_get_device_list(nullptr)[0]);
  ibv_pd* pd = ibv_alloc_pd(context);
  char* data = pages(kData);
  ibv_mr* mr = ibv_reg_mr_iova2(pd, data, kData, 0, kAllAccess);

  uint64_t& word(size_t offset) const { return *reinterpret_cast<uint64_t*>(data + offset); }
  Address address(uint32_t qp) const {
    ibv_port_attr port;
    Address made{0, {}, qp, mr->rkey};
    CHECK(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, port.lid ? 0 : 3, &made.gid) == 0);
    return made.lid = port.lid, made;
  }
};

// Changes to the fields of a correct set-up, by command. A field is then set to this value instead.
using Changes = std::map<std::string, Values>;

// A DEVX queue pair with 16 slots. One umem holds its ring, its CQ's ring and their records.
struct Queue {
  static constexpr unsigned kDepth = 16, kCqAt = 4096, kRecordAt = 8192;
  const Host& host;
  Changes changes;
  char* memory = pages(3 * 4096);
  mlx5dv_devx_umem* umem = mlx5dv_devx_umem_reg(host.context, memory, 3 * 4096, IBV_ACCESS_LOCAL_WRITE);
  mlx5dv_devx_uar* uar = mlx5dv_devx_alloc_uar(host.context, MLX5DV_UAR_ALLOC_TYPE_NC);
  mlx5dv_devx_obj *cq = nullptr, *qp = nullptr;
  uint32_t cqn = 0, qpn = 0, posted = 0;
  // Of the first command that failed. Later ones are not sent.
  std::string refused;
  unsigned status = 0, syndrome = 0;

  explicit Queue(const Host& host, Changes changes = {}) : host(host), changes(changes) {
    for (unsigned i = 0; i < kDepth; i++) cqe(i).op_own = 0xf1;
    uint32_t eqn;
    mlx5dv_pd pd;
    mlx5dv_obj object{};
    object.pd = {host.pd, &pd};
    CHECK(mlx5dv_devx_query_eqn(host.context, 0, &eqn) == 0 && mlx5dv_init_obj(&object, MLX5DV_OBJ_PD) == 0);
    cqn = send("create_cq", 0x400,
               {{"cq_umem_id", umem->umem_id},
                {"cq_umem_offset", kCqAt},
                {"cq_context.log_cq_size", 4},
                {"cq_context.oi", 1},
                {"cq_context.dbr_umem_id", umem->umem_id},
                {"cq_context.dbr_addr", kRecordAt + 64},
                {"cq_context.uar_page", uar->page_id},
                {"cq_context.c_eqn_or_apu_element", eqn}},
               &cq)
              .get("cqn");
    qpn = send("create_qp", 0x500,
               {{"wq_umem_id", umem->umem_id},
                {"qpc.pd", pd.pdn},
                {"qpc.cqn_snd", cqn},
                {"qpc.uar_page", uar->page_id},
                {"qpc.log_sq_size", 4},
                {"qpc.rq_type", 3},
                {"qpc.dbr_umem_id", umem->umem_id},
                {"qpc.dbr_addr", kRecordAt}},
               &qp)
              .get("qpn");
  }

  Mailbox send(const std::string& name, unsigned opcode, Values values, mlx5dv_devx_obj** made = nullptr,
               const ibv_gid* gid = nullptr) {
    Mailbox in(name + "_in"), out(name + "_out");
    if (!refused.empty()) return out;
    values["opcode"] = opcode;
    if (!made) values["qpn"] = qpn;
    for (const auto& [field, value] : changes[name]) values[field] = value;
    for (const auto& [field, value] : values) in.set(field, value);
    if (gid) memcpy(in.at("qpc.primary_address_path.rgid_rip"), gid, sizeof *gid);
    const auto with = [&](auto function, auto subject) {
      return function(subject, in.bytes.data(), in.bytes.size(), out.bytes.data(), out.bytes.size());
    };
    const bool failed = made ? !(*made = with(mlx5dv_devx_obj_create, host.context))
                             : with(name == "query_qp" ? mlx5dv_devx_obj_query : mlx5dv_devx_obj_modify, qp);
    if (failed) refused = name, status = out.get("status"), syndrome = out.get("syndrome");
    return out;
  }

  Address address() const { return host.address(qpn); }
  unsigned state() { return send("query_qp", 0x50b, {}).get("qpc.state"); }

  void connect(const Address& peer) {
    const std::string path = "qpc.primary_address_path.";
    send("rst2init_qp", 0x502,
         {{path + "vhca_port_num", 1},
          {"qpc.pm_state", 3},
          {"qpc.rwe", 1},
          {"qpc.rre", 1},
          {"qpc.rae", 1},
          {"qpc.atomic_mode", 1}});
    Values route{{"qpc.mtu", 3},
                 {"qpc.log_msg_max", 30},
                 {"qpc.remote_qpn", peer.qp},
                 {"qpc.next_rcv_psn", 0xfffffe},
                 {path + "rlid", peer.lid}};
    if (!peer.lid) {
      ibv_ah_attr to{{peer.gid, 0, 3, 64}};
      to.is_global = to.port_num = 1;
      mlx5dv_ah vector;
      mlx5dv_obj object{};
      object.ah = {ibv_create_ah(host.pd, &to), &vector};
      CHECK(mlx5dv_init_obj(&object, MLX5DV_OBJ_AH) == 0);
      uint64_t mac = 0;
      for (const uint8_t byte : vector.av->rmac) mac = mac << 8 | byte;
      route.insert({{path + "src_addr_index", 3},
                    {path + "hop_limit", 64},
                    {path + "udp_sport", 0xc001},
                    {path + "rmac_47_32", mac >> 32},
                    {path + "rmac_31_0", uint32_t(mac)}});
      CHECK(ibv_destroy_ah(object.ah.in) == 0);
    }
    send("init2rtr_qp", 0x503, route, nullptr, peer.lid ? nullptr : &peer.gid);
    send("rtr2rts_qp", 0x504, {{"qpc.next_send_psn", 0xfffffe}, {path + "ack_timeout", 20}, {"qpc.retry_count", 7}});
  }

  // Writes a WQE from its 32-bit words after the control segment.
  uint32_t* post(uint8_t opcode, std::vector<uint32_t> words) {
    auto* wqe = reinterpret_cast<uint32_t*>(memory + posted % kDepth * 64);
    words.insert(words.begin(), {(posted++ & 0xffff) << 8 | opcode, uint32_t(qpn << 8 | (words.size() / 4 + 1)),
                                 MLX5_WQE_CTRL_CQ_UPDATE, 0});
    for (size_t i = 0; i < words.size(); i++) wqe[i] = htobe32(words[i]);
    return wqe;
  }
  uint32_t* transfer(uint8_t opcode, uint32_t rkey, uint32_t remote, uint32_t local, uint32_t size) {
    return post(opcode, {0, remote, rkey, 0, size, host.mr->lkey, 0, local});
  }
  uint32_t* add(uint32_t rkey, uint32_t remote, uint32_t amount, uint32_t result) {
    return post(MLX5_OPCODE_ATOMIC_FA, {0, remote, rkey, 0, 0, amount, 0, 0, 8, host.mr->lkey, 0, result});
  }

  void write_record() {
    __atomic_store_n(reinterpret_cast<uint32_t*>(memory + kRecordAt + 4), htobe32(posted & 0xffff), __ATOMIC_RELEASE);
  }
  void ring(unsigned offset = 0x800) {
    auto* doorbell = reinterpret_cast<uint64_t*>(static_cast<char*>(uar->base_addr) + offset);
    __atomic_store_n(doorbell, htobe64(uint64_t(posted & 0xffff) << 40 | qpn << 8), __ATOMIC_RELEASE);
  }
  void submit() { write_record(), ring(); }

  mlx5_err_cqe& cqe(unsigned index) const {
    return *reinterpret_cast<mlx5_err_cqe*>(memory + kCqAt + index % kDepth * 64);
  }
  bool done(unsigned index) const {
    return (__atomic_load_n(&cqe(index).op_own, __ATOMIC_ACQUIRE) & 1) == (index / kDepth & 1);
  }
  // Waits for a WQE's completion, and returns its syndrome.
  unsigned outcome(unsigned index) const {
    await([&] { return done(index); });
    const mlx5_err_cqe& entry = cqe(index);
    CHECK(be16toh(entry.wqe_counter) == (index & 0xffff) && (be32toh(entry.s_wqe_opcode_qpn) & 0xffffff) == qpn);
    CHECK(entry.op_own >> 4 == (entry.syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ));
    return entry.syndrome;
  }
  unsigned finish() { return submit(), outcome(posted - 1); }
  // Idle, the NIC looks every 2 ms.
  bool stays_undone(unsigned index) const { return usleep(100'000), !done(index); }
};

// Two connected queue pairs. `changes` are to the first.
struct Pair {
  Host host;
  Queue first, second{host};
  uint32_t key = host.mr->rkey;
  explicit Pair(Changes changes = {}) : first(host, changes) {
    first.connect(second.address()), second.connect(first.address());
  }
};
