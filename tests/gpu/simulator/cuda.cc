// As much of CUDA's runtime, driver and management libraries as torch needs, on host memory.
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>

#include "stream.h"

namespace {

enum Error { SUCCESS, NO_MEMORY = 2, OLD_DRIVER = 35, BAD_DEVICE = 101, NOT_READY = 600, NOT_SUPPORTED = 801,
             FORBIDDEN_IN_CAPTURE = 900, CAPTURE_SPOILT = 901 };
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
constexpr int MOST_DEVICES = 16, HOST = -1;
constexpr size_t MEMORY_BYTES = 16ul << 30;

struct Allocation {
  size_t size;
  int device;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

// How cudaDeviceProp begins, in CUDA 12 and 13.
struct Properties {
  char name[256], uuid[16], luid[12];
  size_t memory, shared_memory;
  int registers, warp_size;
  size_t pitch;
  int threads_in_a_block, other_limits[7];
  size_t constant_memory;
  int major, minor;
};

struct PointerAttributes {
  int kind, device;
  const void *on_device, *on_host;
};

// Never destroyed, because streams may still be running when the process ends.
struct Machine {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::vector<Stream*> streams;  // first each device's default one
  std::atomic<unsigned> contexts{0};
  // torch allows one capture at a time.
  std::atomic<bool> is_capturing{false}, is_spoilt{false};
  std::atomic<unsigned long long> captures{0};
  int capture_mode = GLOBAL;
  std::thread::id capturer;

  Machine() {
    for (int device = 0; device < MOST_DEVICES; device++) streams.push_back(new Stream(device));
  }
}& machine = *new Machine;

thread_local int current_device = 0, thread_mode = GLOBAL;

int device_count() { return setting("SIMULATED_GPUS", 2); }

bool has_old_driver() { return setting("SIMULATED_OLD_DRIVER", 0); }

// For the calls that CUDA counts as unsafe during a capture. Such a call spoils it.
bool is_forbidden() {
  use_device();
  if (!machine.is_capturing || thread_mode == RELAXED || machine.capture_mode == RELAXED) return false;
  bool is_capturer = machine.capturer == std::this_thread::get_id();
  if (!is_capturer && (thread_mode != GLOBAL || machine.capture_mode != GLOBAL)) return false;
  return machine.is_spoilt = true;
}

int allocate(void** address, size_t size, int device) {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  if (size > MEMORY_BYTES) return NO_MEMORY;
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return NO_MEMORY;
  std::lock_guard guard(machine.mutex);
  machine.allocations[static_cast<char*>(*address)] = {size + 1, device};
  return SUCCESS;
}

bool find(const void* pointer, Allocation* found) {
  auto address = static_cast<const char*>(pointer);
  std::lock_guard guard(machine.mutex);
  auto entry = machine.allocations.upper_bound(address);
  if (entry == machine.allocations.begin()) return false;
  *found = (--entry)->second;
  return address < entry->first + found->size;
}

int unsupported() { return NOT_SUPPORTED; }

}  // namespace

int use_device() {
  machine.contexts |= 1u << current_device;
  return current_device;
}

Stream* stream_of(void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) > 2) return static_cast<Stream*>(handle);
  std::lock_guard guard(machine.mutex);
  return machine.streams[current_device];
}

extern "C" {

// For kernels.py.

void simulator_await(void* stream) {
  use_device();
  stream_of(stream)->synchronize();
}

void simulator_sleep(void* stream, long cycles) {
  stream_of(stream)->launch([=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles / 2)); });
}

// The driver and the management library.

int nvmlInit() { return SUCCESS; }
int nvmlInit_v2() { return SUCCESS; }
int nvmlDeviceGetCount_v2(int* count) { return *count = device_count(), SUCCESS; }
int cuInit(unsigned) { return SUCCESS; }

int cuCtxGetCurrent(void** context) {
  *context = machine.contexts >> current_device & 1 ? &machine : nullptr;
  return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = machine.contexts >> device & 1;
  return SUCCESS;
}

int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long, int* status) {
  void* ours = dlsym(RTLD_DEFAULT, name);
  *function = ours ? ours : reinterpret_cast<void*>(unsupported);
  if (status) *status = SUCCESS;
  return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  return cudaGetDriverEntryPoint(name, function, 0, status);
}

// Devices.

int cudaGetLastError() { return SUCCESS; }
int cudaPeekAtLastError() { return SUCCESS; }
int cudaDriverGetVersion(int* version) { return *version = has_old_driver() ? 11040 : 13000, SUCCESS; }
int cudaGetDeviceCount(int* count) { return has_old_driver() ? OLD_DRIVER : (*count = device_count(), SUCCESS); }
int cudaGetDevice(int* device) { return *device = current_device, SUCCESS; }
int cudaDeviceGetAttribute(int* value, int, int) { return *value = 0, SUCCESS; }
int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, SUCCESS; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, SUCCESS; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = MEMORY_BYTES, SUCCESS; }

int cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return BAD_DEVICE;
  current_device = device;
  use_device();
  return SUCCESS;
}

int cudaGetDeviceProperties(Properties* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");
  properties->uuid[0] = device + 1;
  properties->memory = MEMORY_BYTES;
  properties->warp_size = 32;
  properties->threads_in_a_block = 1024;
  properties->major = 9;
  return SUCCESS;
}

int cudaGetDeviceProperties_v2(Properties* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceSynchronize() {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  std::unique_lock guard(machine.mutex);
  auto streams = machine.streams;
  guard.unlock();
  for (Stream* stream : streams)
    if (stream->device == current_device) stream->synchronize();
  return SUCCESS;
}

// Memory.

int cudaMalloc(void** address, size_t size) { return allocate(address, size, current_device); }
int cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, HOST); }

int cudaFree(void* address) {
  if (int error = cudaDeviceSynchronize()) return error;
  std::lock_guard guard(machine.mutex);
  if (auto entry = machine.allocations.extract(static_cast<char*>(address))) munmap(address, entry.mapped().size);
  return SUCCESS;
}

int cudaFreeHost(void* address) { return cudaFree(address); }

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  enum { PAGEABLE, PINNED, DEVICE };
  Allocation found;
  *attributes = {PAGEABLE, 0, pointer, pointer};
  if (find(pointer, &found)) attributes->kind = found.device == HOST ? PINNED : DEVICE;
  if (attributes->kind == DEVICE) attributes->device = found.device;
  return SUCCESS;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* stream) {
  use_device();
  stream_of(stream)->run([=] { std::memmove(to, from, size); });
  Allocation found;
  if (!find(to, &found) || !find(from, &found)) stream_of(stream)->synchronize();  // pageable memory
  return SUCCESS;
}

int cudaMemsetAsync(void* to, int value, size_t size, void* stream) {
  use_device();
  stream_of(stream)->run([=] { std::memset(to, value, size); });
  return SUCCESS;
}

// Streams and events.

int cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  *stream = new Stream(use_device());
  std::lock_guard guard(machine.mutex);
  machine.streams.push_back(*stream);
  return SUCCESS;
}

int cudaStreamQuery(void* handle) {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  Stream* stream = stream_of(handle);
  return stream->has_reached(stream->position()) ? SUCCESS : NOT_READY;
}

int cudaStreamSynchronize(void* stream) {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  stream_of(stream)->synchronize();
  return SUCCESS;
}

int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  if (event->stream && !event->stream->has_reached(event->position))
    stream_of(stream)->launch([now = *event] { now.stream->await(now.position); });
  return SUCCESS;
}

int cudaEventCreateWithFlags(Event** event, unsigned) { return use_device(), *event = new Event, SUCCESS; }
int cudaEventDestroy(Event* event) { return delete event, SUCCESS; }

int cudaEventRecord(Event* event, void* stream) {
  *event = {stream_of(stream), stream_of(stream)->position()};
  return SUCCESS;
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }

int cudaEventQuery(Event* event) {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  return !event->stream || event->stream->has_reached(event->position) ? SUCCESS : NOT_READY;
}

int cudaEventSynchronize(Event* event) {
  if (is_forbidden()) return FORBIDDEN_IN_CAPTURE;
  if (event->stream) event->stream->await(event->position);
  return SUCCESS;
}

// Graphs.

int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, thread_mode), SUCCESS; }

int cudaStreamBeginCapture(void* stream, int mode) {
  stream_of(stream)->capture = new Graph;
  machine.capture_mode = mode;
  machine.capturer = std::this_thread::get_id();
  machine.captures++;
  machine.is_spoilt = false;
  machine.is_capturing = true;
  return SUCCESS;
}

int cudaStreamEndCapture(void* stream, Graph** graph) {
  *graph = nullptr;
  std::swap(*graph, stream_of(stream)->capture);
  machine.is_capturing = false;
  return machine.is_spoilt ? CAPTURE_SPOILT : SUCCESS;
}

int cudaStreamIsCapturing(void* stream, int* status) {
  use_device();
  *status = stream_of(stream)->capture ? 1 + machine.is_spoilt : 0;
  return SUCCESS;
}

// Its later parameters differ between versions, and are left as they are.
int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, Graph** graph) {
  if (id) *id = machine.captures;
  if (graph) *graph = stream_of(stream)->capture;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(void* stream, int* status, unsigned long long* id, Graph** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->nodes.size(), SUCCESS; }
int cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph, uint64_t) { return *copy = new Graph(*graph), SUCCESS; }
int cudaGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

int cudaGraphLaunch(Graph* graph, void* stream) {
  for (const Work& node : graph->nodes) stream_of(stream)->launch(node);
  return SUCCESS;
}
}
