// The NIC's objects. Queues made through verbs and through DEVX differ only in where work comes
// from and where completions go.
#pragma once

#include <infiniband/mlx5dv.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "memory.h"
#include "step.h"
#include "wire.h"

// The header wraps these names in macros; we define the functions behind them.
#undef ibv_query_port
#undef ibv_reg_mr

// mlx5dv.h leaves it opaque.
struct mlx5dv_devx_obj {};

namespace connectx {

using Clock = std::chrono::steady_clock;

// The limits of a ConnectX-6 or 7.
constexpr unsigned kLogMaxQueue = 15, kLogMaxCq = 22, kLogMaxMessage = 30, kLogMaxReads = 4, kMaxWqeBytes = 512,
                   kMaxSpans = 30;
constexpr unsigned kPage = 4096, kSlot = 64, kPkeys = 1, kEqn = 0x2b, kMinUdpPort = 0xc000;

struct Context {
  verbs_context verbs{};
  uint16_t port;  // its address on the fabric
  std::deque<ibv_async_event> events;
  struct Uar* shared_uar = nullptr;
};

std::set<Context*>& contexts();

inline Context* context_of(ibv_context* context) { return reinterpret_cast<Context*>(verbs_get_ctx(context)); }

struct Object {
  const char* kind;
  Context* owner;
  // Unique among all kinds, and unlike other processes' numbers, so that no mix-up works by chance.
  uint32_t number;
  int users = 0;
  std::vector<Object*> used;

  Object(const char* kind, Context* owner);
  virtual ~Object();
  template <typename T>
  T* use(T* other) {
    return other->users++, used.push_back(other), other;
  }
};

std::map<uint32_t, Object*>& objects();
bool is_live(const Object* object);
// Refuses while another object uses it.
void destroy(Object* object);
// Reports what a context, or else the process, has left.
void report_leaks(const Context* owner);

template <typename T>
T* find(uint32_t number, const Context* owner = nullptr) {
  const auto found = objects().find(number);
  return found == objects().end() || (owner && found->second->owner != owner) ? nullptr
                                                                              : dynamic_cast<T*>(found->second);
}

// The object behind a caller's handle.
template <typename T, typename Handle>
T* live(Handle* handle) {
  T* object = static_cast<T*>(handle);
  REQUIRE(handle && is_live(object), EINVAL, "%p is no live object", static_cast<void*>(handle));
  return object;
}

struct Pd : Object, ibv_pd {
  explicit Pd(Context* owner) : Object("protection domain", owner), ibv_pd{&owner->verbs.context} {}
};

struct Mr : Object, ibv_mr {
  Memory memory;
  uint64_t iova;
  unsigned access;
  explicit Mr(Context* owner) : Object("memory region", owner), ibv_mr{} {}
};

struct Ah : Object, ibv_ah {
  mlx5_wqe_av vector{};
  explicit Ah(Context* owner) : Object("address handle", owner), ibv_ah{} {}
};

struct Umem : Object, mlx5dv_devx_umem {
  Memory memory;
  bool writable;
  uint64_t page_size;
  explicit Umem(Context* owner) : Object("umem", owner), mlx5dv_devx_umem{number} {}
};

// A ring or a doorbell record.
struct Place {
  const Umem* umem = nullptr;
  uint64_t offset = 0;
};

struct Qp;

struct Uar : Object, mlx5dv_devx_uar {
  std::vector<Qp*> queues;
  char* start;  // within the host's page, which base_addr names
  explicit Uar(Context* owner);
  ~Uar() override;
};

struct DevxObject : Object, mlx5dv_devx_obj {
  using Object::Object;
};

struct EventChannel : Object, mlx5dv_devx_event_channel {
  struct Subscription {
    uint32_t object, event;
    uint64_t cookie;
  };
  int writer;
  bool omits_data;
  std::vector<Subscription> subscriptions;
  explicit EventChannel(Context* owner) : Object("event channel", owner) {}
  ~EventChannel() override;
};

struct Cq : DevxObject, ibv_cq {
  uint32_t size, produced = 0;
  bool overrun = false;
  // Through verbs.
  std::deque<ibv_wc> entries;
  std::atomic<bool> any{false};
  // Through DEVX.
  Place ring, doorbell_record;
  const Uar* uar;
  bool ignores_overrun, collapsed, has_notified = false;
  explicit Cq(Context* owner) : DevxObject("completion queue", owner), ibv_cq{} {}
};

// NCCL's device code emits these two, which mlx5dv.h does not name.
constexpr uint8_t kOpcodeWait = 0x0f, kOpcodeDump = 0x23;

inline bool is_atomic(uint8_t opcode) { return opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_CS; }
inline bool brings_data(uint8_t opcode) { return opcode == MLX5_OPCODE_RDMA_READ || is_atomic(opcode); }

// A send request or a receive.
struct Work {
  uint64_t id;  // the wr_id, or the WQE's index
  uint8_t opcode;
  bool signalled, fenced;
  std::vector<ibv_sge> spans;
  std::string inlined;
  uint64_t length, remote_address, operand, compare;
  uint32_t rkey, immediate, wait_cq, wait_index, slots;

  uint64_t sent;
  uint32_t unanswered;
  uint8_t syndrome;
  std::string cause;
  std::optional<Clock::time_point> held_since;  // when it first found its port down
  void fails(uint8_t with, std::string why) { syndrome = with, cause = std::move(why); }
};

// What the state changes have said about a connection.
struct Path {
  uint16_t peer_port;  // 0 if the address leads nowhere
  uint32_t peer_qp, mtu, log_max_message, send_psn, receive_psn, first_receive_psn, access, ece;
  uint8_t timeout, retries, rnr_retries, rnr_timer;
};

struct Qp : DevxObject, ibv_qp {
  Path path{};
  Cq *sends_to = nullptr, *receives_to = nullptr;

  // As a requester. `retired` numbers the first of `sends`, of which `issued` are wholly on their way.
  std::deque<Work> sends;
  uint64_t retired = 0, issued = 0, in_flight = 0;

  // As a responder.
  std::deque<Work> receives;
  std::deque<Packet> inbox, responses;
  bool gave_up = false;

  // Through verbs. A slot is free once the completion of it or a later request has been polled.
  ibv_qp_init_attr created{};
  uint32_t wanted_ece = 0;
  uint64_t posted = 0, freed = 0;
  std::deque<uint64_t> frees;

  // Through DEVX. The indices count slots.
  Uar* uar = nullptr;
  Place ring, doorbell_record;
  uint32_t depth = 0;
  uint16_t announced = 0, fetched = 0, completed = 0;
  bool deaf = false, recordless = false;
  std::optional<Clock::time_point> unreadable_since, look_at;
  std::string last_look, firmware_context;

  explicit Qp(Context* owner);
  ~Qp() override;
};

std::set<Qp*>& queue_pairs();

// fabric.cc
constexpr unsigned kRoceGids = 4;
bool gid_of(uint16_t port, unsigned index, ibv_gid* gid);
inline bool is_roce_v2(unsigned gid_index) { return gid_index % 2; }
void mac_of(uint16_t port, uint8_t mac[6]);
// The bytes that an MTU code stands for, or 0 if the port cannot carry them.
inline unsigned mtu_bytes(unsigned code) {
  return code >= 1 && code <= 5 && 128u << code <= settings().mtu ? 128u << code : 0;
}
// The port that has this GID and that our GID of this index can reach, or 0.
uint16_t port_with(const ibv_gid& gid, unsigned source_index);
// The same for a verbs address. On RoCE the kernel looks the peer up at once, so this may refuse.
uint16_t resolve(uint16_t from, const ibv_ah_attr& address);
inline unsigned rail_of(uint16_t port) { return port % kPortsPerNode; }
// The device that has this port of our own node.
inline unsigned device_of(uint16_t port) {
  const auto& cables = settings().cables;
  return std::find(cables.begin(), cables.end(), rail_of(port)) - cables.begin();
}
// Whether packets from one port arrive at the other.
bool has_path(uint16_t from, uint16_t to);
// What a test has done to a device's link. A silent one passes nothing and raises no event. A deaf one passes
// requests, but no responses to its own.
enum class Link { kUp, kDown, kSilent, kDeaf };
Link& device_link(unsigned device);
inline Link link_of(uint16_t port) { return device_link(device_of(port)); }
inline bool passes_requests(uint16_t port) { return link_of(port) == Link::kUp || link_of(port) == Link::kDeaf; }
// Gives all ports of this process their link or takes it away, with the events. It is in events.cc.
void plug(bool is_in);
// Counts payload that leaves a port.
inline void count_sent(uint16_t port, uint32_t bytes) { count(Count(kSentBytes + device_of(port)), bytes); }

// ece.cc. The options have their version in the top four bits, and are 0 without ECE.
uint32_t offered_ece();
// What a queue pair that becomes ready to receive takes of the options that it is asked for.
uint32_t take_ece(uint32_t wanted);

// sysfs.cc
inline unsigned card_of(unsigned device) { return device / settings().ports_per_card; }
// Writes a device's part of the sysfs tree if there is one, and returns its folder of the infiniband class.
std::string publish(unsigned device, const char* name);

// requester.cc
bool advance(Qp& qp);
void take_response(const Packet& response);
void lose_node(uint16_t node);
// Moves to the error state. What is outstanding is flushed on the NIC's thread.
void fail(Qp& qp, const std::string& cause, std::optional<ibv_event_type> event = {});
void reset(Qp& qp);

// responder.cc
void take_request(Packet request);
bool serve(Qp& qp);

// regions.cc. Each returns what is wrong, or nothing.
std::string reach(const Qp& qp, uint32_t key, uint64_t address, uint64_t length, unsigned access, const Mr** found);
std::string check_spans(const Qp& qp, const Work& work, unsigned access);
std::string copy_spans(const Qp& qp, const Work& work, uint64_t offset, char* bytes, size_t size, bool to_spans);

// doorbells.cc and rings.cc
bool listen(Uar& uar);
// Whether a doorbell and the record have asked for an event at the queue's first error.
bool is_armed(const Cq& cq);
bool look_for_lost_doorbells(Qp& qp);
// The slots that the WQE with this control segment takes, or 0 if it is not the WQE of this index.
unsigned slots_of(const Qp& qp, uint16_t index, const char* control);
bool fetch(Qp& qp);
void write_cqe(Qp& qp, const Work& work);

// verbs_work.cc
extern const ibv_context_ops data_path;
void complete_send(Qp& qp, const Work& work);
void complete_receive(Qp& qp, const Work& work, const Header* message);

// events.cc
void raise_event(Qp& qp, ibv_event_type type);
void overrun(Cq& cq);
void announce_error(Cq& cq);

// nic.cc
void start_nic();

}  // namespace connectx
