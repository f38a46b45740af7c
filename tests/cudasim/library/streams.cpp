// Streams, events and the two schedules.
//
// Queued operations form a graph that holds only the orderings CUDA promises. The lazy schedule
// runs an operation at the last moment that the graph allows, the eager one at the first.
#include <set>
#include <utility>

#include "state.h"

namespace cudasim {

struct Event {
  int device;
  OperationPtr recorded;
};

namespace {

constexpr uintptr_t kPerThreadStream = 2;  // 0 and 1 both name the legacy stream
constexpr unsigned kNonBlockingFlag = 1;
constexpr int kPollsBeforeProgress = 32;  // so that a loop on a query ends

auto& streams = *new std::set<Stream*>;
auto& events = *new std::set<Event*>;
auto& queued = *new std::map<int64_t, OperationPtr>;
int64_t operations_so_far = 0;
Stream* legacy_streams[kMaxDevices];
thread_local Stream* per_thread_streams[kMaxDevices];

Stream* create_stream(bool non_blocking) {
  return *streams.insert(new Stream{current_device, non_blocking, nullptr}).first;
}

bool is_pending(const OperationPtr& operation) { return operation && !operation->done; }

void execute(const OperationPtr& operation) {
  if (operation->work) operation->work();
  append_to_log("executed", operation->entry);
  operation->done = true;
  operation->work = nullptr;
  operation->prerequisites.clear();
  queued.erase(operation->entry.operation);
  sim.counters.pending = queued.size();
}

OperationPtr newest_pending_prerequisite(const Operation& operation) {
  OperationPtr newest;
  for (const OperationPtr& other : operation.prerequisites) {
    if (is_pending(other) && (!newest || other->entry.operation > newest->entry.operation)) {
      newest = other;
    }
  }
  return newest;
}

// Where the order is free, the newest work goes first: issue order would hide a missing wait.
void finish(const OperationPtr& goal) {
  std::vector<OperationPtr> path;
  if (is_pending(goal)) path.push_back(goal);
  while (!path.empty()) {
    if (OperationPtr prerequisite = newest_pending_prerequisite(*path.back())) {
      path.push_back(prerequisite);
    } else {
      execute(path.back());
      path.pop_back();
    }
  }
}

void advance_if_eager() {
  if (!sim.settings.eager) return;
  for (auto next = queued.begin(); next != queued.end();) {
    const OperationPtr operation = (next++)->second;
    if (!operation->stalls && !newest_pending_prerequisite(*operation)) execute(operation);
  }
}

Status launch_status() { return sim.kernel_error.empty() ? kSuccess : kLaunchFailed; }

Status poll(const OperationPtr& operation) {
  if (is_pending(operation)) {
    if (++operation->polls < kPollsBeforeProgress) return kNotReady;
    finish(operation);
    advance_if_eager();
  }
  return launch_status();
}

// The legacy stream and the blocking streams of a device wait for each other.
bool implicitly_ordered(const Stream* one, const Stream* other) {
  const Stream* legacy = legacy_streams[one->device];
  return one->device == other->device && !one->non_blocking && !other->non_blocking &&
         (one == legacy || other == legacy);
}

}  // namespace

// Returns null for a destroyed or made-up handle.
Stream* find_stream(Stream* handle) {
  const auto number = reinterpret_cast<uintptr_t>(handle);
  if (number > kPerThreadStream) return streams.count(handle) ? handle : nullptr;
  Stream*& stream =
      (number == kPerThreadStream ? per_thread_streams : legacy_streams)[current_device];
  if (!stream) stream = create_stream(false);
  return stream;
}

OperationPtr enqueue(Stream* handle, LogEntry entry, std::function<void()> work,
                     OperationPtr after, bool stalls) {
  Stream* stream = find_stream(handle);
  entry.operation = ++operations_so_far;
  entry.device = stream->device;
  entry.stream = reinterpret_cast<uintptr_t>(handle);
  const auto operation = std::make_shared<Operation>();
  *operation = {entry, std::move(work), {stream->last, std::move(after)}, stalls};
  for (const Stream* other : streams) {
    if (implicitly_ordered(stream, other)) operation->prerequisites.push_back(other->last);
  }
  stream->last = queued[entry.operation] = operation;
  sim.counters.pending = queued.size();
  append_to_log("enqueued", entry);
  advance_if_eager();
  return operation;
}

Status wait_on_host(const char* function, const OperationPtr& operation) {
  LogEntry entry = describe("wait", function);
  if (operation) {
    entry.operation = operation->entry.operation;
    entry.stream = operation->entry.stream;
    entry.device = operation->entry.device;
  }
  append_to_log("wait", entry);
  finish(operation);
  advance_if_eager();
  return launch_status();
}

void finish_all_work() {
  while (!queued.empty()) finish(queued.rbegin()->second);
}

EXPORT Status sim_stall(Stream* stream) {
  const Lock lock(sim.mutex);
  if (!find_stream(stream)) return kInvalidHandle;
  enqueue(stream, describe("stall"), nullptr, nullptr, true);
  return kSuccess;
}

EXPORT Status cudaDeviceSynchronize() {
  ENTER_CUDA();
  append_to_log("wait", describe("wait", __func__));
  const auto snapshot = queued;
  for (auto item = snapshot.rbegin(); item != snapshot.rend(); ++item) {
    if (item->second->entry.device == current_device) finish(item->second);
  }
  advance_if_eager();
  return launch_status();
}

EXPORT Status cudaStreamCreate(Stream** stream) {
  ENTER_CUDA();
  *stream = create_stream(false);
  return kSuccess;
}

EXPORT Status cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
  ENTER_CUDA();
  *stream = create_stream(flags & kNonBlockingFlag);
  return kSuccess;
}

EXPORT Status cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int /*priority*/) {
  ENTER_CUDA();
  *stream = create_stream(flags & kNonBlockingFlag);
  return kSuccess;
}

// The stream's queued work still runs. Its address is never reused, so stale handles stay invalid.
EXPORT Status cudaStreamDestroy(Stream* stream) {
  ENTER_RELEASE();
  if (!streams.erase(stream)) return kInvalidHandle;
  if (is_pending(stream->last) && !stream->non_blocking) {
    const int caller_device = std::exchange(current_device, stream->device);
    enqueue(nullptr, describe("wait_event"), nullptr, stream->last);
    current_device = caller_device;
  }
  stream->last = nullptr;
  return kSuccess;
}

EXPORT Status cudaStreamGetFlags(Stream* handle, unsigned* flags) {
  ENTER_CUDA();
  const Stream* stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  *flags = stream->non_blocking ? kNonBlockingFlag : 0;
  return kSuccess;
}

EXPORT Status cudaStreamGetDevice(Stream* handle, int* device) {
  ENTER_CUDA();
  const Stream* stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  *device = stream->device;
  return kSuccess;
}

EXPORT Status cudaStreamIsCapturing(Stream*, int* capture_status) {
  ENTER_CUDA();
  *capture_status = 0;
  return kSuccess;
}

EXPORT Status cudaStreamSynchronize(Stream* stream) {
  ENTER_CUDA();
  if (!find_stream(stream)) return kInvalidHandle;
  return wait_on_host(__func__, enqueue(stream, describe("record"), nullptr));
}

EXPORT Status cudaStreamQuery(Stream* handle) {
  ENTER_CUDA();
  const Stream* stream = find_stream(handle);
  return stream ? poll(stream->last) : kInvalidHandle;
}

EXPORT Status cudaStreamWaitEvent(Stream* stream, Event* event, unsigned /*flags*/) {
  ENTER_CUDA();
  if (!find_stream(stream) || !events.count(event)) return kInvalidHandle;
  enqueue(stream, describe("wait_event"), nullptr, event->recorded);
  return kSuccess;
}

EXPORT Status cudaEventCreateWithFlags(Event** event, unsigned /*flags*/) {
  ENTER_CUDA();
  *event = *events.insert(new Event{current_device, nullptr}).first;
  return kSuccess;
}

EXPORT Status cudaEventDestroy(Event* event) {
  ENTER_RELEASE();
  if (!events.erase(event)) return kInvalidHandle;
  delete event;
  return kSuccess;
}

EXPORT Status cudaEventRecord(Event* event, Stream* handle) {
  ENTER_CUDA();
  const Stream* stream = find_stream(handle);
  if (!stream || !events.count(event) || stream->device != event->device) return kInvalidHandle;
  event->recorded = enqueue(handle, describe("record"), nullptr);
  return kSuccess;
}

EXPORT Status cudaEventQuery(Event* event) {
  ENTER_CUDA();
  return events.count(event) ? poll(event->recorded) : kInvalidHandle;
}

EXPORT Status cudaEventSynchronize(Event* event) {
  ENTER_CUDA();
  return events.count(event) ? wait_on_host(__func__, event->recorded) : kInvalidHandle;
}

}  // namespace cudasim
