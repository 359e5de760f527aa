#include "objects.h"

#include <algorithm>

namespace connectx {
namespace {

std::set<const Object*>& addresses() {
  static auto& all = *new std::set<const Object*>;
  return all;
}

template <typename Items, typename Condition>
void erase_where(Items& items, Condition condition) {
  items.erase(std::remove_if(items.begin(), items.end(), condition), items.end());
}

}  // namespace

std::map<uint32_t, Object*>& objects() {
  static auto& all = *new std::map<uint32_t, Object*>;
  return all;
}

std::set<Context*>& contexts() {
  static auto& all = *new std::set<Context*>;
  return all;
}

std::set<Qp*>& queue_pairs() {
  static auto& all = *new std::set<Qp*>;
  return all;
}

Object::Object(const char* kind, Context* owner) : kind(kind), owner(owner) {
  static uint32_t last = own_node() << 11;
  number = ++last;
  objects()[number] = this;
  addresses().insert(this);
  count(kLive);
}

Object::~Object() {
  for (Object* other : used) other->users--;
  objects().erase(number);
  addresses().erase(this);
  count(kLive, -1);
}

Qp::Qp(Context* owner) : DevxObject("queue pair", owner), ibv_qp{} {
  qp_num = number;
  queue_pairs().insert(this);
}

Qp::~Qp() {
  queue_pairs().erase(this);
  state = IBV_QPS_ERR;
  receives.clear();
  serve(*this);
  for (Cq* cq : {sends_to, receives_to})
    if (cq) erase_where(cq->entries, [&](const ibv_wc& entry) { return entry.qp_num == number; });
  if (uar) {
    listen(*uar);
    erase_where(uar->queues, [&](const Qp* qp) { return qp == this; });
  }
  erase_where(owner->events, [&](const ibv_async_event& event) { return event.element.qp == this; });
  wake_nic();
}

bool is_live(const Object* object) { return addresses().count(object); }

void destroy(Object* object) {
  REQUIRE(object->users == 0, EBUSY, "%s %#x is still in use", object->kind, object->number);
  delete object;
}

void report_leaks(const Context* owner) {
  for (const auto& [number, object] : objects())
    if ((!owner || object->owner == owner) && object != object->owner->shared_uar)
      complain(kLeaked, text("%s %#x", object->kind, number));
}

}  // namespace connectx
