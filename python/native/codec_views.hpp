// Keeps a batch for as long as its large tensors live, and frees those that die before the rest. Nothing here
// uses Python, since a tensor may die on any thread, with no GIL, or after Python has ended.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/fd.hpp"
#include "headrace/feed/batch.hpp"

namespace binding::codec {

/// The views of a batch share it.
using HeldBatch = const headrace::feed::Batch;

/// Discards the dead tensors of batches that live on. It waits for later decodes first, because a loop drops
/// a batch's tensors moments apart, and the next batch in that memory would fault on each discarded page.
class DiscardQueue {
 public:
  /// The name is the batch's own copy. The tensor is discarded at the start of the last of so many decodes.
  void add(const std::shared_ptr<HeldBatch>& held, std::string_view name, std::uint64_t decodes) noexcept {
    // A forked child may find the mutex locked for ever, and its parent still uses the memory.
    if (fork_detector_.forked() || held.use_count() == 1) return;
    const std::lock_guard lock{mutex_};
    if (state_ == State::closed) return held->discard(name);
    try {
      dead_.push_back({held, name, decodes_ + decodes});
    } catch (const std::bad_alloc&) {
      held->discard(name);
    }
  }

  void count_decode() { advance(State::open); }

  /// No decode will follow, so tensors are discarded at once from now on.
  void close() { advance(State::closed); }

 private:
  enum class State : std::uint8_t { open, closed };

  struct Dead {
    std::weak_ptr<HeldBatch> held;
    std::string_view name;
    std::uint64_t due;
  };

  void advance(State next) {
    if (fork_detector_.forked()) return;
    const std::lock_guard lock{mutex_};
    state_ = next;
    ++decodes_;
    std::erase_if(dead_, [&](const Dead& dead) {
      if (state_ == State::open && dead.due > decodes_) return dead.held.expired();
      if (const std::shared_ptr<HeldBatch> held = dead.held.lock()) held->discard(dead.name);
      return true;
    });
  }

  headrace::detail::ForkDetector fork_detector_;
  std::mutex mutex_;
  State state_ = State::open;
  std::uint64_t decodes_ = 0;
  std::vector<Dead> dead_;
};

/// A large tensor or array owns one of these.
class View {
 public:
  View(std::shared_ptr<HeldBatch> held, std::string_view name,
       std::shared_ptr<DiscardQueue> discards) noexcept
      : held_{std::move(held)}, name_{name}, discards_{std::move(discards)} {}
  View(const View&) = delete;
  View& operator=(const View&) = delete;

  /// A loop may hold part of a batch while it takes the next one, so the first decode proves nothing.
  ~View() { discards_->add(held_, name_, 2); }

 private:
  std::shared_ptr<HeldBatch> held_;
  std::string_view name_;
  std::shared_ptr<DiscardQueue> discards_;
};

}  // namespace binding::codec
