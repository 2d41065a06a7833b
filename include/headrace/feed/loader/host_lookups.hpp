#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/node.hpp"
#include "headrace/core/address.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/thread/thread.hpp"

namespace headrace::detail::feed {

/// Looks up each host on a thread of its own, since a resolver can block for seconds and cannot be
/// interrupted. Nothing waits for these threads: one that outlives its owner ends by itself.
class HostLookups {
 public:
  /// A process has at most this many look-ups at once.
  static constexpr std::size_t max_threads = 128;

  struct Answer {
    std::string host;
    /// Their ports are 0.
    std::vector<SocketAddress> addresses;
    std::string why_none;
  };

  using Resolve = std::vector<SocketAddress> (*)(const Endpoint&);

  /// `node` is woken when a look-up ends.
  HostLookups(AnyNode& node, Resolve resolve_with) : resolve_{resolve_with} { inbox_->node = &node; }
  HostLookups(const HostLookups&) = delete;
  HostLookups& operator=(const HostLookups&) = delete;

  ~HostLookups() {
    const std::lock_guard lock{inbox_->mutex};
    inbox_->node = nullptr;
  }

  /// Gives false if the process has `limit` look-ups already. Otherwise one answer will follow.
  bool start(const std::string& host, std::size_t limit) {
    std::atomic<std::size_t>& running = process_wide<RenewedAfterFork<Count>>().get().running;
    const std::size_t others = running.fetch_add(1);
    if (others >= limit) {
      --running;
      return false;
    }
    try {
      Thread thread;
      thread.start(
          [inbox = inbox_, resolve_with = resolve_, &running,
           answer = std::list<Answer>{{host, {}, "out of memory"}}]() mutable {
            try {
              answer.front() = look_up(answer.front().host, resolve_with);
            } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
              // The answer that was made beforehand says so.
            }
            --running;
            inbox->post(std::move(answer));
          },
          mib);
      thread.detach();
    } catch (const Error& error) {
      --running;
      inbox_->post({Answer{host, {}, "cannot look up " + in_quotes(host) + ": " + error.what()}});
    } catch (const std::bad_alloc&) {
      --running;
      throw;
    }
    return true;
  }

  std::list<Answer> take_answers() {
    const std::lock_guard lock{inbox_->mutex};
    return std::exchange(inbox_->answers, {});
  }

  /// This blocks unless the host is written as an address.
  static Answer look_up(const std::string& host, Resolve resolve_with) {
    try {
      return {host, resolve_with({host, 0}), {}};
    } catch (const std::exception& error) {
      return {host, {}, error.what()};
    }
  }

 private:
  struct Count {
    static constexpr const char* process_key = "HostLookups::Count 1";

    /// A child has none of its parent's threads.
    explicit Count(const Count* /*parent*/) {}

    std::atomic<std::size_t> running{0};
    ForkDetector fork_detector;
  };

  struct Inbox {
    void post(std::list<Answer> answer) noexcept {
      const std::lock_guard lock{mutex};
      answers.splice(answers.end(), answer);
      if (node != nullptr) node->wake();
    }

    std::mutex mutex;
    std::list<Answer> answers;
    /// This is null once the owner has gone.
    AnyNode* node = nullptr;
  };

  Resolve resolve_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
};

}  // namespace headrace::detail::feed
