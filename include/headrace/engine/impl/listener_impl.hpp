#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/wire/hello.hpp"
#include "headrace/engine/impl/channel_impl.hpp"
#include "headrace/thread/ready_signal.hpp"

namespace headrace::detail {

/// Implements an engine's listener. The first thread owns the listening sockets. It reads the hello of each
/// connection, and hands it to the thread that the channel's secret names, so all threads share one port.
class EngineListenerImpl : public std::enable_shared_from_this<EngineListenerImpl> {
 public:
  explicit EngineListenerImpl(std::shared_ptr<EngineImpl> engine) : engine_{std::move(engine)} {
    signal_.open();
    for (unsigned index = 0; index < engine_->thread_count(); ++index) acceptors_.emplace_back(*this, index);
  }

  const ForkDetector fork_detector;

  // Any thread but a progress thread may make the public calls.

  /// If this throws, `destroy` must still follow.
  void open(std::string_view addresses) {
    const ListenAddresses resolved = resolve_listen_addresses(addresses);
    // The sockets open last, when every thread can take a connection.
    for (unsigned index = engine_->thread_count(); index-- > 0;) {
      Acceptor& acceptor = acceptors_[index];
      acceptor.thread.call([&] {
        acceptor.listener = listen_at(acceptor.thread.node(), index == 0 ? resolved : ListenAddresses{});
        acceptor.thread.add(acceptor);
        if (index != 0) return;
        address_ = acceptor.listener.address();
        route_connections(acceptor.listener,
                          [this](const Hello& hello, Fd& socket) { return route(hello, socket); });
      });
    }
  }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] int fd() const noexcept { return signal_.fd(); }

  /// Gives null on timeout.
  std::shared_ptr<EngineChannelImpl> accept(Timeout timeout) {
    const Instant deadline = after(std::chrono::steady_clock::now(), timeout.duration());
    std::unique_lock lock{mutex_};
    if (!wait_until(changed_, lock, deadline, [&] { return stopped_ || !ready_.empty(); })) return nullptr;
    if (stopped_) throw Error{Errc::invalid_handle, "the listener's engine is gone"};
    const bool was_full = ready_.size() >= max_unaccepted;
    std::shared_ptr<EngineChannelImpl> channel = std::move(ready_.front());
    ready_.pop_front();
    ++accepted_;
    signal_.set(!ready_.empty());
    lock.unlock();
    // Any command makes a thread look at its listeners again.
    for (std::size_t index = 0; was_full && index < acceptors_.size(); ++index)
      acceptors_[index].thread.post({[](void* /*unused*/) {}, nullptr});
    return channel;
  }

  ListenerStats stats() {
    ListenerStats sum;
    for (Acceptor& acceptor : acceptors_) {
      acceptor.thread.call([&] {
        const ListenerStats own = acceptor.listener.stats();
        sum.refused += own.refused;
        if (!own.last_refusal.empty()) sum.last_refusal = own.last_refusal;
      });
    }
    const std::lock_guard lock{mutex_};
    sum.accepted = accepted_;
    return sum;
  }

  void destroy() noexcept {
    for (Acceptor& acceptor : acceptors_) acceptor.thread.call([&] { acceptor.close(); });
    for (Acceptor& acceptor : acceptors_) {
      for (const Joining& unaccepted : acceptor.joining) unaccepted.channel->destroy();
    }
    for (const auto& unaccepted : ready_) unaccepted->destroy();
  }

 private:
  /// Further peers wait in the nodes' listeners, which have a limit of their own.
  static constexpr std::size_t max_unaccepted = 4096;
  /// A caller may destroy the listener as soon as it has a channel, so that waits this long for its members.
  static constexpr Duration join_time = std::chrono::seconds{1};
  static constexpr Duration retry_time = std::chrono::milliseconds{1};

  /// Holds a channel whose further members have yet to join.
  struct Joining {
    std::shared_ptr<EngineChannelImpl> channel;
    Instant deadline;
  };

  /// Holds a further channel whose main channel another thread has yet to take.
  struct EarlyMember {
    Channel channel;
    FeatureValue place;
    Instant deadline;
  };

  /// Takes the channels that one thread's node has admitted. It belongs to that thread.
  struct Acceptor final : Review {
    Acceptor(EngineListenerImpl& of_listener, unsigned of_thread) noexcept
        : owner{of_listener}, index{of_thread}, thread{owner.engine_->thread(index)} {}

    Instant review(Instant now) override {
      if (!thread.has_node()) {
        owner.on_stopped();
        return never;
      }
      while (has_pending(listener) && owner.has_room()) take(*accept_pending(listener), now);
      early.remove_if([&](EarlyMember& member) { return try_join(member) || now >= member.deadline; });
      joining.remove_if([&](Joining& waiting) { return try_hand_out(waiting, now); });
      if (!early.empty()) return now + retry_time;
      return joining.empty() ? never : joining.front().deadline;
    }

    void take(Channel channel, Instant now) {
      const auto place = find_feature(peers_features(channel), member_feature);
      if (place && place->number != 0) {
        early.push_back({std::move(channel), *place, after(now, owner.engine_->options.handshake_timeout)});
        return;
      }
      joining.push_back({make_impl<EngineChannelImpl>(owner.engine_, index), now + join_time});
      joining.back().channel->accept(std::move(channel));
      joining.back().channel->split_messages();
    }

    bool try_join(EarlyMember& member) {
      const std::shared_ptr<ChannelGroup> group = owner.engine_->groups.find(member.place.secret);
      if (!group) return static_cast<bool>(error_of(member.channel));
      group->accept_further(member.place.number, thread, std::move(member.channel));
      return true;
    }

    bool try_hand_out(const Joining& waiting, Instant now) {
      EngineChannelImpl& channel = *waiting.channel;
      if (!channel.is_settled() && channel.main().is_running() && now < waiting.deadline) return false;
      owner.on_ready(waiting.channel);
      return true;
    }

    void close() noexcept {
      unlink();
      early.clear();
      listener = {};
    }

    EngineListenerImpl& owner;
    const unsigned index;
    ProgressThread& thread;
    Listener listener;
    std::list<EarlyMember> early;
    std::list<Joining> joining;
  };

  // The rest are for progress threads.

  /// Gives true if it has taken the connection for another thread.
  bool route(const Hello& hello, Fd& socket) {
    const unsigned index = thread_for(hello.secret, engine_->thread_count());
    if (index == 0) return false;
    Acceptor& acceptor = acceptors_[index];
    acceptor.thread.post_call(
        [self = shared_from_this(), &acceptor, hello, own = std::move(socket)]() mutable {
          if (acceptor.linked() && acceptor.thread.has_node())
            adopt_connection(acceptor.listener, hello, std::move(own));
        });
    return true;
  }

  bool has_room() {
    const std::lock_guard lock{mutex_};
    return ready_.size() < max_unaccepted;
  }

  void on_ready(std::shared_ptr<EngineChannelImpl> channel) {
    const std::lock_guard lock{mutex_};
    ready_.push_back(std::move(channel));
    signal_.set(true);
    changed_.notify_all();
  }

  void on_stopped() noexcept {
    const std::lock_guard lock{mutex_};
    stopped_ = true;
    signal_.set(true);
    changed_.notify_all();
  }

  const std::shared_ptr<EngineImpl> engine_;
  std::deque<Acceptor> acceptors_;
  std::string address_;
  /// It guards all that follows.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<EngineChannelImpl>> ready_;
  std::uint64_t accepted_ = 0;
  bool stopped_ = false;
  ReadySignal signal_;
};

}  // namespace headrace::detail
