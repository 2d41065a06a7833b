#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "headrace/engine/impl/channel_group.hpp"

namespace headrace::detail {

/// Opens one window on each of an engine's threads, under one token. Any thread but a progress thread may
/// use it.
class EngineWindowImpl {
 public:
  /// With no group, the window is open to all channels.
  EngineWindowImpl(std::shared_ptr<EngineImpl> engine, std::shared_ptr<ChannelGroup> group,
                   const Source& memory, Access access, Exposure exposure)
      : engine_{std::move(engine)}, group_{std::move(group)} {
    memory.copy_to(memory_);
    plan_ = {slices_of(memory_), access, exposure, make_token(memory_.size())};
  }

  const ForkDetector fork_detector;

  [[nodiscard]] WindowToken token() const noexcept { return plan_.token; }

  /// If this throws, `revoke` must still follow.
  void open() {
    for (unsigned index = 0; index < engine_->thread_count(); ++index) {
      ProgressThread& thread = group_ ? group_->member(index).thread : engine_->thread(index);
      Share& share = shares_.emplace_back(thread, engine_->options.cancel_grace);
      share.plan = &plan_;
      thread.call([&] {
        if (group_) return group_->member(index).expose(share);
        share.window = expose_as(thread.node(), plan_.slices, plan_.access, plan_.exposure, plan_.token);
      });
    }
  }

  void revoke() noexcept {
    const std::lock_guard lock{mutex_};
    for (Share& share : shares_) share.thread.post<&Share::close>(share);
    for (Share& share : shares_) share.revoked.wait();
    shares_.clear();
    memory_.clear();
  }

 private:
  /// Revokes one thread's window, once its transfers have ended or have had their grace.
  struct Share final : WindowShare, Review {
    Share(ProgressThread& owner, Duration length) noexcept : thread{owner}, grace{length} {}

    void close() noexcept {
      WindowShare::unlink();
      grace_end = after(std::chrono::steady_clock::now(), grace);
      thread.add(*this);
    }

    Instant review(Instant now) override {
      const bool in_use = Internals::of(window).get() != nullptr && close_window(window);
      if (in_use && now < grace_end) return grace_end;
      Review::unlink();
      window.revoke();
      revoked.set();
      return never;
    }

    ProgressThread& thread;
    const Duration grace;
    Instant grace_end;
    Event revoked;
  };

  const std::shared_ptr<EngineImpl> engine_;
  const std::shared_ptr<ChannelGroup> group_;
  /// It keeps a second `revoke` waiting until the first has ended.
  std::mutex mutex_;
  /// This keeps the buffers alive for the members that have yet to join.
  Segments memory_;
  WindowPlan plan_;
  std::deque<Share> shares_;
};

}  // namespace headrace::detail
