// The threads that share an op's tasks.
//
// An op ends when its tasks are done, not when every thread has come to a barrier, as in OpenMP.
// So a thread that lost its core to the router delays nobody, unless it is inside a task.
//
//   tasks   | caller's share -> | helper 1's share -> | helper 2's share -> |
//
// Each thread walks its own share, which keeps its reads sequential, then takes from the others'.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "vector.h"

// Waits by spinning through the gap between two ops, and by sleeping through anything longer.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (std::chrono::steady_clock::now() < deadline)
      if (ready()) return;
    std::unique_lock lock(mutex);
    sleepers++;
    woken.wait(lock, ready);
    sleepers--;
  }

  void notify() {
    if (sleepers == 0) return;
    mutex.lock(), mutex.unlock();  // a sleeper is now either before its check or asleep
    woken.notify_all();
  }

 private:
  std::mutex mutex;
  std::condition_variable woken;
  std::atomic<int> sleepers{0};
};

class Pool {
 public:
  static constexpr Index MAX_THREADS = 512;
  std::mutex in_use;

  void run(Index threads, Index count, void (*function)(void*, Index), void* argument) {
    for (; started < threads; started++) std::thread(&Pool::help, this, started).detach();
    task = function, context = argument, unfinished = count, team = threads;
    for (Index i = 0; i < threads; i++)
      shares[i].range = uint64_t(count * (i + 1) / threads) << 32 | count * i / threads;
    round++;
    posted.notify();
    work(0);
    finished.wait([&] { return unfinished == 0; });
  }

 private:
  void help(Index self) {
    for (uint64_t seen = 0;;) {
      posted.wait([&] { return round != seen && self < team; });
      seen = round;
      work(self);
    }
  }

  // `task` is read only after a claim, and a round lasts until its claims are reported.
  // So a helper that comes late finds nothing, or joins the next round.
  void work(Index self) {
    Index done = 0, threads = team;
    for (Index i = 0; i < threads; i++) {
      auto& range = shares[(self + i) % threads].range;
      for (uint64_t seen = range; uint32_t(seen) < seen >> 32; seen = range)
        if (range.compare_exchange_weak(seen, seen + 1)) task(context, uint32_t(seen)), done++;
    }
    if (done && (unfinished -= done) == 0) finished.notify();
  }

  struct alignas(64) {
    std::atomic<uint64_t> range{0};  // the end in the high half, the next task in the low
  } shares[MAX_THREADS];
  void (*task)(void*, Index) = nullptr;
  void* context = nullptr;
  std::atomic<uint64_t> round{0};
  std::atomic<Index> team{0}, unfinished{0};
  Signal posted, finished;
  Index started = 1;
};

inline Pool& pool = *new Pool;  // never destroyed: its helpers sleep in it at exit

// Runs body(0) to body(count - 1) in any order. A caller that finds the pool in use works alone.
template <class Body>
void parallel(Index threads, Index count, Body body) {
  std::unique_lock lock(pool.in_use, std::defer_lock);
  if (threads > 1 && count > 1 && lock.try_lock()) {
    auto task = [](void* context, Index i) { (*static_cast<Body*>(context))(i); };
    return pool.run(std::min(threads, Pool::MAX_THREADS), count, task, &body);
  }
  for (Index i = 0; i < count; i++) body(i);
}

// The same for light work on rows of `width` values, in tasks big enough to be worth sharing.
template <class Body>
void parallel_rows(Index threads, Index rows, Index width, Body body) {
  Index step = ceil_div(8192, width);
  parallel(threads, ceil_div(rows, step), [&](Index task) {
    for (Index row = task * step; row < std::min(rows, (task + 1) * step); row++) body(row);
  });
}

// Working memory that only grows. Declared thread_local, it costs no allocation per call.
template <class T>
struct Scratch {
  std::vector<T> values;
  T* take(Index count) {
    if (Index(values.size()) < count) values.resize(count);
    return values.data();
  }
};
