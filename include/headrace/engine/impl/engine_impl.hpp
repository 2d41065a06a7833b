#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "headrace/engine/engine.hpp"
#include "headrace/engine/impl/features.hpp"
#include "headrace/engine/impl/op.hpp"
#include "headrace/engine/impl/placement.hpp"

namespace headrace::detail {

class ChannelGroup;

/// Finds an accepted group by its secret, for its further channels. Any thread may use it.
class GroupTable {
 public:
  /// Gives false if the secret is taken.
  bool add(const Secret& secret, std::weak_ptr<ChannelGroup> group) {
    const std::lock_guard lock{mutex_};
    return groups_.emplace(secret, std::move(group)).second;
  }

  void remove(const Secret& secret) noexcept {
    const std::lock_guard lock{mutex_};
    groups_.erase(secret);
  }

  std::shared_ptr<ChannelGroup> find(const Secret& secret) {
    const std::lock_guard lock{mutex_};
    const auto found = groups_.find(secret);
    return found != groups_.end() ? found->second.lock() : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<Secret, std::weak_ptr<ChannelGroup>> groups_;
};

/// Owns an engine's threads, and what they share. After the engine is destroyed it lives on, stopped, for as
/// long as any handle refers to it. Any thread may use it.
class EngineImpl {
 public:
  EngineImpl(const AnyEngine::NodeMaker& make_node, Options chosen, const EngineOptions& engine_options)
      : options{std::move(chosen)} {
    check_options(options);
    const std::vector<Cpus> placed = place_threads(engine_options, allowed_cpus());
    for (std::size_t count = 0; count < placed.size(); ++count) {
      threads_.push_back(std::make_unique<ProgressThread>(node_options().max_spin,
                                                          Callback<>::to<&EngineImpl::request_stop>(this)));
    }
    try {
      for (const Cpus& cpus : placed) start_next_thread(make_node, cpus);
    } catch (...) {
      stop();
      throw;
    }
  }

  const Options options;
  const ForkDetector fork_detector;
  OpPool ops;
  GroupTable groups;

  [[nodiscard]] unsigned thread_count() const noexcept { return static_cast<unsigned>(threads_.size()); }
  [[nodiscard]] ProgressThread& thread(unsigned index) const noexcept { return *threads_[index]; }
  [[nodiscard]] bool maps_buffers() const noexcept { return maps_buffers_; }

  /// Gives each thread in turn, for the channels that are dialled.
  unsigned next_thread() noexcept {
    return dialled_.fetch_add(1, std::memory_order_relaxed) % thread_count();
  }

  /// Has every thread destroy its node, which ends every request.
  void request_stop() noexcept {
    for (const auto& thread : threads_) thread->request_stop();
  }

  /// Does work that a request's end must not depend on. If it throws, the engine stops.
  template <class Work>
  void attempt(Work work) noexcept {
    try {
      work();
    } catch (...) {
      request_stop();
    }
  }

  void stop() noexcept {
    request_stop();
    for (unsigned index = 0; index < started_; ++index) threads_[index]->join();
  }

 private:
  /// A progress thread shares its cores with the callers, so it spins for less than a node would.
  static constexpr Duration default_spin = std::chrono::microseconds{50};

  [[nodiscard]] Options node_options() const {
    Options own = options;
    // The engine lets the grace pass by itself, since a node would serve no other caller meanwhile.
    own.cancel_grace = {};
    if (own.max_spin == Options{}.max_spin) own.max_spin = default_spin;
    return own;
  }

  void start_next_thread(const AnyEngine::NodeMaker& make_node, const Cpus& cpus) {
    thread(started_).start("hr-engine-" + std::to_string(started_), [&] {
      // The node's memory comes from the NUMA node that its thread runs on.
      run_on(cpus);
      AnyNode node = make_node(node_options());
      maps_buffers_ = detail::maps_buffers(node);
      if (thread_count() > 1)
        offer_features(node, format_feature(threads_feature, {thread_count(), identity_}));
      return node;
    });
    ++started_;
  }

  const Secret identity_ = make_secret();
  unsigned started_ = 0;
  bool maps_buffers_ = false;
  std::atomic<unsigned> dialled_{0};
  std::vector<std::unique_ptr<ProgressThread>> threads_;
};

/// Gives null if the handle is empty, and in a forked child.
template <class Impl>
Impl* usable(const std::shared_ptr<Impl>& impl) noexcept {
  return impl && !impl->fork_detector.forked() ? impl.get() : nullptr;
}

template <class Impl>
Errc why_unusable(const std::shared_ptr<Impl>& impl) noexcept {
  return impl ? Errc::forked : Errc::invalid_handle;
}

template <class Impl>
Impl& require(const std::shared_ptr<Impl>& impl) {
  if (usable(impl) == nullptr) throw Error{why_unusable(impl)};
  return *impl;
}

/// Makes the insides of a handle. A forked child leaks them, since it lacks the threads that were using them.
template <class Impl, class... Arguments>
std::shared_ptr<Impl> make_impl(Arguments&&... arguments) {
  return {new Impl{std::forward<Arguments>(arguments)...}, [](Impl* impl) {
            if (!impl->fork_detector.forked()) delete impl;
          }};
}

}  // namespace headrace::detail
