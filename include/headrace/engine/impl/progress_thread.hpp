#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <utility>

#include "headrace/channel/completion_queue.hpp"
#include "headrace/core/callback.hpp"
#include "headrace/engine/impl/mailbox.hpp"
#include "headrace/engine/impl/wake_batch.hpp"
#include "headrace/schedule/adaptive_spin.hpp"
#include "headrace/thread/thread.hpp"

namespace headrace::detail {

/// Hears that a request of a thread's node has ended, on that thread.
class RequestOwner {
 public:
  virtual void on_request_ended(Result result) = 0;

 protected:
  ~RequestOwner() = default;
};

/// Tags a thread's list of reviews.
struct Reviewing;

/// Waits, on a progress thread, for something that no request reports.
class Review : public Hook<Reviewing> {
 public:
  /// It is called after each round that did work, and at the time that it last gave. It may unlink itself,
  /// and no other review.
  virtual Instant review(Instant now) = 0;

 protected:
  ~Review() = default;
};

/// Gives the code of the exception that is being handled.
inline std::error_code current_error() noexcept {
  try {
    throw;
  } catch (const std::system_error& error) {
    return error.code();
  } catch (const std::bad_alloc&) {
    return system_code(ENOMEM);
  } catch (...) {
    return Errc::aborted;
  }
}

/// Runs one node, and the commands that other threads post to it. Destroying the node aborts its requests,
/// and stops the thread.
///
/// Every command runs, in order and one at a time. Once the thread has stopped, those who post take its
/// place, and their commands find the node gone. So no caller has to know whether the engine still lives.
class ProgressThread {
 public:
  /// `on_exception` runs on this thread, when its work has thrown.
  ProgressThread(Duration max_spin, Callback<> on_exception) : spin_{max_spin}, on_exception_{on_exception} {}

  /// Has the new thread call `make_node`, and throws what that throws.
  template <class MakeNode>
  void start(const std::string& name, MakeNode make_node) {
    std::exception_ptr failure;
    Event started;
    thread_.start([&, this] {
      ::pthread_setname_np(::pthread_self(), name.c_str());
      try {
        node_ = make_node();
        requests_.emplace(node_);
      } catch (...) {
        failure = std::current_exception();
      }
      const bool runs = !failure;
      started.set();
      if (runs) run();
    });
    started.wait();
    if (!failure) return;
    thread_.join();
    std::rethrow_exception(failure);
  }

  // Any thread may make these calls, but no progress thread those that wait.

  void post(Command command) noexcept {
    if (!mailbox_.post(command)) run_stopped();
  }

  /// Has the thread call a member of the object.
  template <auto method, class Object>
  void post(Object& object) noexcept {
    post({[](void* self) { (static_cast<Object*>(self)->*method)(); }, &object});
  }

  /// Has the thread make the call. Unlike the others, this allocates.
  template <class Call>
  void post_call(Call call) {
    post({[](void* owned) { (*std::unique_ptr<Call>{static_cast<Call*>(owned)})(); },
          new Call{std::move(call)}});
  }

  /// Has the thread make the call, waits for that, and throws what it threw.
  template <class Call>
  void call(Call call) {
    struct Pending {
      void run() noexcept {
        try {
          body();
        } catch (...) {
          failure = std::current_exception();
        }
        done.set();
      }

      Call& body;
      std::exception_ptr failure;
      Event done;
    } pending{call, nullptr, {}};
    post<&Pending::run>(pending);
    pending.done.wait();
    if (pending.failure) std::rethrow_exception(pending.failure);
  }

  void request_stop() noexcept { post<&ProgressThread::destroy_node>(*this); }
  void join() noexcept { thread_.join(); }

  // The rest are for commands, reviews and the owners of requests.

  /// It is empty once the thread is stopping.
  [[nodiscard]] AnyNode& node() noexcept { return node_; }
  [[nodiscard]] bool has_node() const noexcept { return Internals::of(node_).base() != nullptr; }
  [[nodiscard]] CompletionQueue<RequestOwner*>& requests() noexcept { return *requests_; }

  /// Stops after an exception, which may have left the node halfway through a call. It is not for a call that
  /// the node makes.
  void fail() noexcept {
    destroy_node();
    on_exception_();
  }

  void add(Review& review) noexcept {
    if (!review.linked()) reviews_.push_back(review);
    // This round's reviews may be over.
    next_review_ = {};
  }

  /// Tells the owners of the requests that have ended, and whether there were any.
  bool collect() {
    bool any = false;
    while (auto completion = Internals::of(*requests_)->take()) {
      completion->value->on_request_ended(std::move(completion->result));
      any = true;
    }
    return any;
  }

  /// Takes a call that wakes the waiters of a request, and makes it when `WakeBatch` says.
  template <auto method, class Object>
  void defer(Object& object) noexcept {
    if (deferred_count_ == deferred_.size()) run_deferred();
    deferred_[deferred_count_] = {[](void* self) { (static_cast<Object*>(self)->*method)(); }, &object};
    ++deferred_count_;
  }

 private:
  /// A thread that posts without pause must not keep the node from being polled.
  static constexpr std::size_t commands_per_round = 256;

  static Instant clock() noexcept { return std::chrono::steady_clock::now(); }

  void destroy_node() noexcept { node_ = {}; }

  void run() noexcept {
    Instant idle_since = never;
    while (has_node()) {
      if (round()) {
        if (idle_since != never) spin_.on_hit(clock() - idle_since);
        idle_since = never;
      } else if (idle_since == never) {
        idle_since = clock();
      } else if (clock() - idle_since < spin_.time()) {
        relax();
      } else {
        spin_.on_miss();
        sleep();
        idle_since = never;
      }
    }
    mailbox_.mark_stopped();
    run_stopped();
  }

  /// Sleeps until a round has done work.
  void sleep() noexcept {
    do {
      run_deferred();
      guard([this] {
        if (node_.arm()) mailbox_.sleep(node_.fd(), next_review_);
        return false;
      });
    } while (!round() && has_node());
  }

  /// Tells whether there was any work.
  bool round() noexcept {
    const bool worked = guard([this] {
      bool any = run_commands();
      any |= node_.poll();
      any |= collect();
      if (any || !has_node() || (next_review_ != never && clock() >= next_review_)) any |= run_reviews();
      return any;
    });
    if (deferred_count_ != 0 && (!has_node() || wakes_.is_due(clock(), deferred_count_, requests_->size())))
      run_deferred();
    return worked;
  }

  template <class Work>
  bool guard(Work work) noexcept {
    try {
      return work();
    } catch (...) {
      fail();
      return true;
    }
  }

  bool run_commands() {
    std::size_t count = 0;
    for (Command command{}; count < commands_per_round && mailbox_.take(command); ++count)
      command.run(command.object);
    return count != 0;
  }

  /// Tells whether that ended a request.
  bool run_reviews() {
    next_review_ = never;
    if (reviews_.empty()) return false;
    const Instant now = clock();
    reviews_.for_each([&](Review& review) { next_review_ = std::min(next_review_, review.review(now)); });
    return collect();
  }

  void run_deferred() noexcept {
    for (std::size_t index = 0; index < deferred_count_; ++index)
      deferred_[index].run(deferred_[index].object);
    deferred_count_ = 0;
    wakes_.on_woken();
  }

  /// The first thread to come here runs rounds until none has asked for more. The others return at once.
  void run_stopped() noexcept {
    if (rounds_wanted_.fetch_add(1, std::memory_order_acq_rel) != 0) return;
    for (std::size_t served = 1; served != 0;) {
      while (round()) continue;
      served = rounds_wanted_.fetch_sub(served, std::memory_order_acq_rel) - served;
    }
  }

  Mailbox mailbox_;
  std::atomic<std::size_t> rounds_wanted_{0};
  alignas(cache_line) AnyNode node_;
  std::optional<CompletionQueue<RequestOwner*>> requests_;
  List<Review, Reviewing> reviews_;
  Instant next_review_ = never;
  std::array<Command, 256> deferred_{};
  std::size_t deferred_count_ = 0;
  WakeBatch wakes_;
  AdaptiveSpin spin_;
  Callback<> on_exception_;
  Thread thread_;
};

}  // namespace headrace::detail
