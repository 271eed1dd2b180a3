// Threads that stay together for a whole pass through the model.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "../_runtime/native.h"

namespace qkit {

// One thread leads, and the others take what tasks they can. The leader waits for tasks and never for threads, so one
// that has lost its core holds up at most the task in its hands. Whoever waits for long sleeps, which frees a core for it.
class Team {
 public:
  template <class Lead>
  static void gather(ParallelFor run, int64_t threads, Lead lead) {
    Team team;
    parallel(run, threads, 1, [&](int64_t, int64_t) {
      if (!team.has_leader_.exchange(true)) {
        lead(team);
        team.is_over_ = true;
        team.wake();
      }
      while (!team.is_over_) {
        team.work();
        team.wait_until([&] { return team.unclaimed_ > 0 || team.is_over_; });
      }
    });
  }

  // For the leader: calls `task(i)` for each i below `count`, and returns when all are done.
  template <class Task>
  void each(int64_t count, Task task) {
    if (count == 1) return task(int64_t{0});
    call_ = [](void* own, int64_t i) { (*static_cast<Task*>(own))(i); };
    task_ = &task, count_ = count, unfinished_ = count, unclaimed_ = count;
    wake();
    work();
    wait_until([&] { return unfinished_ == 0; });
  }

 private:
  static constexpr int kSpinning = 100;  // microseconds, which is longer than a task takes for one token

  void work() {
    for (int64_t left = unclaimed_; left > 0;)
      if (unclaimed_.compare_exchange_weak(left, left - 1)) {  // only now is it safe to read which task this is
        call_(task_, count_ - left);
        if (--unfinished_ == 0) wake();
        left = unclaimed_;
      }
  }

  template <class Ready>
  void wait_until(Ready ready) {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(kSpinning);
    while (!ready())
      if (std::chrono::steady_clock::now() > patience) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, ready);
        --sleepers_;
        return;
      }
  }

  void wake() {
    if (!sleepers_) return;
    mutex_.lock(), mutex_.unlock();
    changed_.notify_all();
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  void (*call_)(void*, int64_t) = nullptr;
  void* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<bool> has_leader_{false}, is_over_{false};
  alignas(64) std::atomic<int64_t> unfinished_{0}, sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace qkit
