// Asynchronous events: through the context for verbs objects, and through channels for DEVX objects.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

void queue_event(Context& context, const ibv_async_event& event) {
  context.events.push_back(event);
  eventfd_write(context.verbs.context.async_fd, 1);
}

void raise_port_event(ibv_event_type type) {
  for (Context* context : contexts()) queue_event(*context, {{.port_num = 1}, type});
}

// The cookie, and then the kernel's `struct mlx5_eqe`: its type is byte 1, and the number is at `at`.
void notify(const Object& object, uint8_t type, size_t at) {
  for (const auto& [number, candidate] : objects()) {
    const auto* channel = dynamic_cast<EventChannel*>(candidate);
    if (!channel) continue;
    for (const auto& subscription : channel->subscriptions) {
      if (subscription.object != object.number || subscription.event != type) continue;
      char event[8 + 64] = {};
      const uint32_t named = htobe32(object.number);
      memcpy(event, &subscription.cookie, 8), event[8 + 1] = type, memcpy(event + 8 + at, &named, 4);
      send(channel->writer, event, channel->omits_data ? 8 : sizeof event, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }
}

}  // namespace

EventChannel::~EventChannel() { close(fd), close(writer); }

void raise_event(Qp& qp, ibv_event_type type) {
  if (!qp.uar) return queue_event(*qp.owner, {{.qp = &qp}, type});
  notify(qp,
         type == IBV_EVENT_QP_ACCESS_ERR ? EVENT_TYPE_WQ_ACCESS_ERROR
         : type == IBV_EVENT_QP_REQ_ERR  ? EVENT_TYPE_WQ_INVAL_REQ_ERROR
                                         : EVENT_TYPE_WQ_CATAS_ERROR,
         56);
}

static void set_link(unsigned device, Link link) {
  const bool is_down = link == Link::kDown, was_down = std::exchange(device_link(device), link) == Link::kDown;
  for (Context* context : contexts())
    if (is_down != was_down && device_of(context->port) == device)
      queue_event(*context, {{.port_num = 1}, is_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE});
  wake_nic();
}

void plug(bool is_in) {
  for (unsigned device = 0; device < kPortsPerNode; device++) set_link(device, is_in ? Link::kUp : Link::kDown);
}

void overrun(Cq& cq) {
  if (std::exchange(cq.overrun, true)) return;
  complain(kViolations, text("completion queue %#x has overrun its %u entries", cq.number, cq.size));
  cq.ring.umem ? notify(cq, EVENT_TYPE_CQ_ERROR, 32) : queue_event(*cq.owner, {{.cq = &cq}, IBV_EVENT_CQ_ERR});
}

void announce_error(Cq& cq) {
  if (!cq.has_notified && is_armed(cq)) cq.has_notified = true, notify(cq, EVENT_TYPE_COMP, 56);
}

extern "C" {

int virtual_connectx_raise(int type) {
  std::lock_guard guard(big_lock());
  raise_port_event(ibv_event_type(type));
  return contexts().size();
}

int virtual_connectx_plug(int is_in) {
  std::lock_guard guard(big_lock());
  plug(is_in);
  return contexts().size();
}

int virtual_connectx_link(int device, int state) {
  std::lock_guard guard(big_lock());
  if (device < 0 || device >= int(kPortsPerNode) || state < 0 || state > int(Link::kDeaf)) return -1;
  return set_link(device, Link(state)), 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  // An event leaves the queue early if its queue pair is destroyed.
  for (eventfd_t one; eventfd_read(context->async_fd, &one) == 0;) {
    std::lock_guard guard(big_lock());
    auto& events = context_of(context)->events;
    if (!events.empty()) return *event = events.front(), events.pop_front(), 0;
  }
  return -1;
}

void ibv_ack_async_event(ibv_async_event*) {}

const char* ibv_event_type_str(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_CQ_ERR: return "completion queue error";
    case IBV_EVENT_QP_FATAL: return "fatal queue pair error";
    case IBV_EVENT_QP_REQ_ERR: return "invalid request to a queue pair";
    case IBV_EVENT_QP_ACCESS_ERR: return "access violation at a queue pair";
    default: return "unknown";
  }
}

mlx5dv_devx_event_channel* mlx5dv_devx_create_event_channel(ibv_context* context,
                                                            mlx5dv_devx_create_event_channel_flags flags) {
  return make({__func__}, [&]() -> mlx5dv_devx_event_channel* {
    require_capability("devx"), require_capability("events");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) throw Refusal{errno};
    auto* channel = new EventChannel(context_of(context));
    channel->fd = ends[0], channel->writer = ends[1],
    channel->omits_data = flags & MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA;
    return channel;
  });
}

void mlx5dv_devx_destroy_event_channel(mlx5dv_devx_event_channel* channel) {
  call({__func__}, [&] { destroy(live<EventChannel>(channel)); });
}

int mlx5dv_devx_subscribe_devx_event(mlx5dv_devx_event_channel* channel, mlx5dv_devx_obj* object, uint16_t size,
                                     uint16_t events[], uint64_t cookie) {
  return call({__func__}, [&] {
    REQUIRE(size && size % sizeof *events == 0, EINVAL, "the list of events has %u bytes", size);
    for (size_t i = 0; i < size / sizeof *events; i++)
      live<EventChannel>(channel)->subscriptions.push_back(
          {object ? live<DevxObject>(object)->number : 0, events[i], cookie});
  });
}

ssize_t mlx5dv_devx_get_event(mlx5dv_devx_event_channel* channel, mlx5dv_devx_async_event_hdr* event, size_t size) {
  return read(channel->fd, event, size);
}

}  // extern "C"
}  // namespace connectx
