// NCCL over Unix sockets: transfers for tensorlink, and the collectives of DDP and FSDP.
//
// Like the real one, it refuses two ranks on one GPU, starts a thread for each call of a non-blocking communicator,
// looks at a stream on that thread as it connects, and does not report a dead peer: that kernel runs until its
// communicator is aborted.
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "stream.h"

extern "C" int cudaSetDevice(int device);
extern "C" int cudaStreamQuery(void* stream);

namespace {

constexpr int FORBIDDEN_IN_CAPTURE = 900;
enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, MEAN };
constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr useconds_t RETRY = 500, COLLECTIVE_LASTS = 5000;  // long enough for an overlap to show

struct UniqueId {
  char bytes[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, fewest_channels, most_channels;
};

struct Greeting {
  int rank;
  char gpu[60];
};

using Bytes = std::vector<char>;

// Never freed, because its threads may outlast an abort.
struct Comm {
  const int size, rank, device;
  const bool is_blocking;
  const int channels;
  std::vector<int> sockets = std::vector<int>(size, -1);
  std::atomic<int> state{IN_PROGRESS}, kernels{0};
  std::atomic<bool> is_aborted{false};

  void connect_all(const UniqueId& id) {
    Greeting ours{rank, {}}, theirs;
    const char* host = std::getenv("NCCL_HOSTID");
    std::snprintf(ours.gpu, sizeof ours.gpu, "%s/%d", host ? host : "", device);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), result = SUCCESS;
    at_address(bind, listener, id, rank);
    listen(listener, size);
    for (int met = 0; met < size - 1 && !result; met++) {
      int fd = -1;
      while (!is_aborted && (fd = met < rank ? dial(id, met) : accept(listener, nullptr, nullptr)) < 0) usleep(RETRY);
      if (!write_all(fd, &ours, sizeof ours) || !read_all(fd, &theirs, sizeof theirs)) result = SYSTEM_ERROR;
      else if (!std::strcmp(ours.gpu, theirs.gpu)) result = INVALID_USAGE;
      else sockets[theirs.rank] = fd;
    }
    close(listener);
    cudaSetDevice(device);
    if (cudaStreamQuery(nullptr) == FORBIDDEN_IN_CAPTURE) result = CUDA_ERROR;
    state = result;
  }

  void send_to(int peer, const void* data, size_t length) {
    if (!write_all(sockets[peer], &length, sizeof length) || !write_all(sockets[peer], data, length)) hang();
  }

  void receive_from(int peer, void* data, size_t length) {
    size_t sent;
    if (!read_all(sockets[peer], &sent, sizeof sent) || sent != length || !read_all(sockets[peer], data, length)) hang();
  }

  // Every rank's data, in the order of the ranks.
  Bytes gather(const void* own, size_t length) {
    Bytes all(size * length);
    std::copy_n(static_cast<const char*>(own), length, all.data() + rank * length);
    for (int root = 0; root < size; root++) broadcast(all.data() + root * length, length, root);
    return all;
  }

  void broadcast(void* data, size_t length, int root) {
    if (rank != root) return receive_from(root, data, length);
    for (int peer = 0; peer < size; peer++)
      if (peer != rank) send_to(peer, data, length);
  }

  void hang() {
    while (!is_aborted) usleep(RETRY);
  }

  static int at_address(int call(int, const sockaddr*, socklen_t), int fd, const UniqueId& id, int rank) {
    sockaddr_un address{AF_UNIX, {}};
    std::memcpy(address.sun_path + 1, id.bytes, 16);
    address.sun_path[17] = rank;
    return call(fd, reinterpret_cast<sockaddr*>(&address), sizeof address);
  }

  static int dial(const UniqueId& id, int rank) {
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (at_address(connect, fd, id, rank) == 0) return fd;
    close(fd);
    return -1;
  }

  static bool write_all(int fd, const void* data, size_t length) {
    for (ssize_t done = 0, step; done < ssize_t(length); done += step)
      if ((step = send(fd, static_cast<const char*>(data) + done, length - done, MSG_NOSIGNAL)) <= 0) return false;
    return true;
  }

  static bool read_all(int fd, void* data, size_t length) {
    for (ssize_t done = 0, step; done < ssize_t(length); done += step)
      if ((step = recv(fd, static_cast<char*>(data) + done, length - done, 0)) <= 0) return false;
    return true;
  }
};

enum Kind { TRANSFER, COLLECTIVE };
std::atomic<int> unfinished[2], overlaps, launches, channels;

// The calls that will be one kernel.
struct Group {
  Comm* comm = nullptr;
  Stream* stream = nullptr;
  Kind kind = TRANSFER;
  std::vector<Work> calls;
};

thread_local Group group;
thread_local int group_depth = 0;

int launch_group() {
  auto taken = std::make_shared<Group>(std::exchange(group, {}));
  Comm* comm = taken->comm;
  if (!comm) return SUCCESS;
  launches++;
  comm->kernels++;
  unfinished[taken->kind]++;
  if (unfinished[!taken->kind]) overlaps++;
  Work kernel = [taken, comm] {
    if (taken->kind == COLLECTIVE) usleep(COLLECTIVE_LASTS);
    for (const Work& call : taken->calls) call();
    unfinished[taken->kind]--;
    comm->kernels--;
  };
  if (comm->is_blocking) return taken->stream->launch(kernel), SUCCESS;
  comm->state = IN_PROGRESS;
  std::thread([=] {
    bool was_idle = taken->stream->push(kernel);
    comm->state = SUCCESS;
    if (was_idle) taken->stream->drain();
  }).detach();
  return IN_PROGRESS;
}

int post(Comm* comm, void* handle, Kind kind, Work call) {
  Stream* stream = stream_of(handle);
  if (!comm || comm->is_aborted || comm->state != SUCCESS || stream->device != comm->device) return INVALID_ARGUMENT;
  if (group.comm && (group.comm != comm || group.stream != stream)) return INVALID_USAGE;
  group.comm = comm;
  group.stream = stream;
  group.kind = kind;
  group.calls.push_back(std::move(call));
  return group_depth ? SUCCESS : launch_group();
}

template <typename T>
void reduce(const Bytes& gathered, int ranks, size_t first, size_t count, int how, void* out) {
  auto all = reinterpret_cast<const T*>(gathered.data());
  size_t each = gathered.size() / sizeof(T) / ranks;
  for (size_t index = 0; index < count; index++) {
    T total = all[first + index];
    for (int rank = 1; rank < ranks; rank++) {
      T next = all[rank * each + first + index];
      total = how == MAXIMUM ? std::max(total, next) : how == MINIMUM ? std::min(total, next) : T(total + next);
    }
    static_cast<T*>(out)[index] = how == MEAN ? total / ranks : total;
  }
}

// Reduces `total` elements over the ranks, and keeps `count` of them from `first` on.
int post_reduction(const void* in, void* out, size_t total, size_t first, size_t count, int type, int how, Comm* comm,
                   void* stream) {
  auto function = type == FLOAT32 ? reduce<float> : type == FLOAT64 ? reduce<double> : type == INT64 ? reduce<int64_t>
                : type == INT32 ? reduce<int32_t> : type == UINT8 ? reduce<uint8_t> : nullptr;
  if (!function || how == PRODUCT || how > MEAN) return INVALID_ARGUMENT;
  return post(comm, stream, COLLECTIVE,
              [=] { function(comm->gather(in, total * WIDTHS[type]), comm->size, first, count, how, out); });
}

}  // namespace

extern "C" {

// How often a collective and a transfer were posted at once, and how many kernels there have been.
int simulator_overlaps() { return overlaps; }
int simulator_launches() { return launches; }
// Those of the communicators that have not been aborted.
int simulator_channels() { return channels; }

int ncclGetVersion(int* version) { return *version = 23007, SUCCESS; }
const char* ncclGetErrorString(int result) { return result == SYSTEM_ERROR ? "system error" : "invalid usage"; }
const char* ncclGetLastError(Comm*) { return "simulated"; }
int ncclGetUniqueId(UniqueId* id) { return getrandom(id, sizeof *id, 0) == sizeof *id ? SUCCESS : SYSTEM_ERROR; }

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, const Config* config) {
  bool is_blocking = setting("NCCL_COMM_BLOCKING", !config || config->blocking != 0);
  int wanted = config && config->most_channels > 0 ? config->most_channels : 32;
  Comm* comm = *made = new Comm{size, rank, use_device(), is_blocking, wanted};
  channels += comm->channels;
  if (setting("SIMULATED_BROKEN_NCCL", 0)) comm->state = SYSTEM_ERROR;
  else if (is_blocking) comm->connect_all(id);
  else std::thread([=] { comm->connect_all(id); }).detach();
  return comm->state;
}

int ncclCommGetAsyncError(Comm* comm, int* state) { return *state = comm->state, SUCCESS; }
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, SUCCESS; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, SUCCESS; }

int ncclCommFinalize(Comm* comm) {
  while (comm->kernels) usleep(RETRY);
  return SUCCESS;
}

int ncclCommAbort(Comm* comm) {
  if (!comm->is_aborted.exchange(true)) channels -= comm->channels;
  for (int fd : comm->sockets) shutdown(fd, SHUT_RDWR);
  ncclCommFinalize(comm);
  for (int& fd : comm->sockets) close(std::exchange(fd, -1));
  return SUCCESS;
}

int ncclCommDestroy(Comm* comm) { return ncclCommFinalize(comm), ncclCommAbort(comm); }
int ncclGroupStart() { return group_depth++, SUCCESS; }
int ncclGroupEnd() { return --group_depth ? SUCCESS : launch_group(); }

int ncclSend(const void* data, size_t count, int type, int peer, Comm* comm, void* stream) {
  return post(comm, stream, TRANSFER, [=] { comm->send_to(peer, data, count * WIDTHS[type]); });
}

int ncclRecv(void* data, size_t count, int type, int peer, Comm* comm, void* stream) {
  return post(comm, stream, TRANSFER, [=] { comm->receive_from(peer, data, count * WIDTHS[type]); });
}

int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Comm* comm, void* stream) {
  return post(comm, stream, COLLECTIVE, [=] {
    if (comm->rank == root) std::memmove(out, in, count * WIDTHS[type]);
    comm->broadcast(out, count * WIDTHS[type], root);
  });
}

int ncclBcast(void* data, size_t count, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

int ncclAllGather(const void* in, void* out, size_t count, int type, Comm* comm, void* stream) {
  return post(comm, stream, COLLECTIVE, [=] {
    Bytes all = comm->gather(in, count * WIDTHS[type]);
    std::copy(all.begin(), all.end(), static_cast<char*>(out));
  });
}

int ncclAllReduce(const void* in, void* out, size_t count, int type, int how, Comm* comm, void* stream) {
  return post_reduction(in, out, count, 0, count, type, how, comm, stream);
}

int ncclReduceScatter(const void* in, void* out, size_t count, int type, int how, Comm* comm, void* stream) {
  return post_reduction(in, out, count * comm->size, count * comm->rank, count, type, how, comm, stream);
}
}
