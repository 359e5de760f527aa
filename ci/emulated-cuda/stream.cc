// Streams, events and graphs of the stand-in driver. A graph replays its work in the order of capture.
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "driver.h"

using namespace emulated;

namespace {

constexpr int kCaptureUnsupported = 900, kCaptureIsolation = 905;
constexpr unsigned kExternal = 1;

class Stream;

// Each node queues its work on the stream that the graph is launched on.
struct Graph {
  std::vector<std::function<void(Stream&)>> nodes;
  std::vector<Stream*> capturing;
  // Nodes that were added by hand. They run last, whatever they depend on.
  std::vector<std::function<void(Stream&)>> added;
};

class Stream {
 public:
  Graph* capture = nullptr;
  const unsigned long long id = [] {
    static std::atomic<unsigned long long> made;
    return ++made;
  }();

  ~Stream() {
    add(nullptr);
    worker_.join();
  }

  void add(std::function<void()> work) {
    std::lock_guard guard(lock_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  int query() {
    std::lock_guard guard(lock_);
    return capture ? kCaptureUnsupported : queue_.empty() ? 0 : kNotReady;
  }

  int synchronize() {
    std::unique_lock guard(lock_);
    changed_.wait(guard, [&] { return queue_.empty(); });
    return capture ? kCaptureUnsupported : 0;
  }

 private:
  void run() {
    for (std::unique_lock guard(lock_);; changed_.notify_all()) {
      changed_.wait(guard, [&] { return !queue_.empty(); });
      const auto work = queue_.front();
      if (!work) return;
      guard.unlock();
      work();
      guard.lock();
      queue_.pop_front();
    }
  }

  std::mutex lock_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::thread worker_{&Stream::run, this};
};

struct Event {
  // Of the latest record, which happened either on a stream or in a capture.
  std::shared_future<void> reached;
  Graph* capture = nullptr;

  void record(Stream& stream) {
    const auto promise = std::make_shared<std::promise<void>>();
    *this = {promise->get_future(), nullptr};
    stream.add([promise] { promise->set_value(); });
  }

  void hold(Stream& stream) const {
    if (reached.valid()) stream.add([reached = reached] { reached.wait(); });
  }
};

Stream& stream_of(void* handle) {
  if (handle) return *static_cast<Stream*>(handle);
  // Its thread never ends, so it starts only for programs that use it.
  static Stream& default_stream = *new Stream;
  return default_stream;
}

int perform(void* handle, std::function<void(Stream&)> node) {
  Stream& stream = stream_of(handle);
  stream.capture ? stream.capture->nodes.push_back(node) : node(stream);
  return 0;
}

int join(Stream& stream, Graph* graph) {
  if (stream.capture) return stream.capture == graph ? 0 : kCaptureIsolation;
  return graph->capturing.push_back(&stream), stream.capture = graph, 0;
}

}  // namespace

void emulated::hold(const char* what) {
  static const std::string folder = setting("EMULATED_CUDA_HOLD", "");
  if (folder.empty()) return;
  const std::string all = folder + "/" + what, own = all + "." + std::to_string(getpid());
  while (access(all.c_str(), F_OK) == 0 || access(own.c_str(), F_OK) == 0) usleep(1000);
}

int emulated::enqueue(void* stream, std::function<void()> work) {
  return perform(stream, [work](Stream& stream) { stream.add(work); });
}

extern "C" {

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = 0, *highest = -5, 0; }

int cuStreamCreateWithPriority(void** stream, unsigned, int) {
  REQUIRE_CONTEXT();
  return *stream = new Stream, 0;
}

int cuStreamDestroy_v2(void* stream) { return delete static_cast<Stream*>(stream), 0; }
int cuStreamGetId(void* stream, unsigned long long* id) { return *id = stream_of(stream).id, 0; }
int cuStreamQuery(void* stream) { return stream_of(stream).query(); }
int cuStreamSynchronize(void* stream) { return stream_of(stream).synchronize(); }

int cuEventCreate(void** event, unsigned) { return *event = new Event, 0; }
int cuEventDestroy_v2(void* event) { return delete static_cast<Event*>(event), 0; }

int cuEventQuery(void* handle) {
  const auto& reached = static_cast<Event*>(handle)->reached;
  return !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 0 : kNotReady;
}

int cuEventSynchronize(void* handle) {
  const auto& reached = static_cast<Event*>(handle)->reached;
  return reached.valid() ? (reached.wait(), 0) : 0;
}

int cuEventRecordWithFlags(void* handle, void* stream, unsigned flags) {
  Event* event = static_cast<Event*>(handle);
  Graph* capture = stream_of(stream).capture;
  if (capture && flags != kExternal) return *event = {{}, capture}, 0;
  return perform(stream, [event](Stream& stream) { event->record(stream); });
}

int cuStreamWaitEvent(void* stream, void* handle, unsigned flags) {
  const Event* event = static_cast<Event*>(handle);
  if (event->capture) return join(stream_of(stream), event->capture);
  if (stream_of(stream).capture && flags != kExternal) return kCaptureIsolation;
  return perform(stream, [event](Stream& stream) { event->hold(stream); });
}

// Graphs are never freed, so that their addresses can serve as the ids of captures.
int cuStreamBeginCapture_v2(void* stream, int) { return join(stream_of(stream), new Graph); }

int cuStreamGetCaptureInfo_v2(void* stream, int* status, void** id, void** graph, void*** nodes, size_t* count) {
  *id = stream_of(stream).capture;
  // The graph stands for the one node that the stream's next depends on.
  if (graph) *graph = *id, *nodes = reinterpret_cast<void**>(&stream_of(stream).capture), *count = *id != nullptr;
  return *status = *id != nullptr, 0;
}

int cuGraphAddEventRecordNode(void** node, void* graph, void*, size_t, void* event) {
  static_cast<Graph*>(graph)->added.push_back([event](Stream& stream) { static_cast<Event*>(event)->record(stream); });
  return *node = event, 0;
}

int cuGraphAddDependencies(void*, void**, void** to, size_t count) { return count && *to ? 0 : kInvalidValue; }
int cuGraphRemoveDependencies(void*, void**, void** to, size_t count) { return count && *to ? 0 : kInvalidValue; }

int cuStreamEndCapture(void* stream, void** out) {
  Graph* graph = stream_of(stream).capture;
  if (!graph) return kInvalidValue;
  for (Stream* member : graph->capturing) member->capture = nullptr;
  return *out = graph, 0;
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) { return *executable = graph, 0; }
int cuGraphDestroy(void*) { return 0; }
int cuGraphExecDestroy(void*) { return 0; }

int cuGraphLaunch(void* graph, void* stream) {
  for (const auto& node : static_cast<Graph*>(graph)->nodes) node(stream_of(stream));
  for (const auto& node : static_cast<Graph*>(graph)->added) node(stream_of(stream));
  return 0;
}

}  // extern "C"
