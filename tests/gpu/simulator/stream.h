// A stream: work that runs in order, beside the host.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> nodes;
};

// It has no thread of its own. Whoever gives work to an idle stream must run it, or have a new thread do so.
class Stream {
 public:
  explicit Stream(int device) : device(device) {}

  const int device;
  Graph* capture = nullptr;  // where its work goes instead, while it is being captured

  // True if the stream was idle, so that the caller has to `drain` it.
  [[nodiscard]] bool push(Work work) {
    std::lock_guard guard(mutex_);
    if (capture) {
      capture->nodes.push_back(std::move(work));
      return false;
    }
    queue_.push_back(std::move(work));
    return pushed_++ == finished_;
  }

  void drain() {
    while (run_next()) {
    }
  }

  void launch(Work work) {
    if (push(std::move(work))) drain_aside();
  }

  // For work that waits for nothing. On an idle stream it is over when this returns.
  void run(Work work) {
    if (push(std::move(work)) && run_next()) drain_aside();
  }

  uint64_t position() {
    std::lock_guard guard(mutex_);
    return pushed_;
  }

  bool has_reached(uint64_t position) {
    std::lock_guard guard(mutex_);
    return finished_ >= position;
  }

  void await(uint64_t position) {
    std::unique_lock guard(mutex_);
    progress_.wait(guard, [&] { return finished_ >= position; });
  }

  void synchronize() { await(position()); }

 private:
  void drain_aside() {
    std::thread([this] { drain(); }).detach();
  }

  // True if more is left.
  bool run_next() {
    std::unique_lock guard(mutex_);
    Work work = std::move(queue_.front());
    queue_.pop_front();
    guard.unlock();
    work();
    guard.lock();
    finished_++;
    progress_.notify_all();
    return finished_ < pushed_;
  }

  std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Work> queue_;
  uint64_t pushed_ = 0, finished_ = 0;
};

// The stream that a handle names. The lowest handles stand for the current device's default stream.
Stream* stream_of(void* handle);

// The current device, on which this makes a context, as nearly every call of CUDA does.
int use_device();

inline int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}
