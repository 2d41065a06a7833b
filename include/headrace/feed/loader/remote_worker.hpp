#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/feed/format/header.hpp"
#include "headrace/feed/plan/actions.hpp"
#include "headrace/feed/plan/dataset_vote.hpp"
#include "headrace/feed/protocol/connection.hpp"
#include "headrace/feed/protocol/siblings.hpp"
#include "headrace/feed/types/options.hpp"
#include "headrace/feed/types/stats.hpp"
#include "headrace/schedule/backoff.hpp"

namespace headrace::detail::feed {

/// Stands for one worker's address at a loader, through any number of connections to it.
class RemoteWorker {
 public:
  enum class State : std::uint8_t {
    disconnected,
    /// It has been dialled, and its first `Status` has yet to come.
    connecting,
    /// It has said what it serves, and waits for the loader to choose a dataset.
    identified,
    ready,
  };

  /// Says why the last connection ended. That stands until the worker answers again.
  enum class Failure : std::uint8_t { none, unreachable, wrong_key, wrong_dataset, duplicate, removed };

  explicit RemoteWorker(const std::string& address) {
    stats_.address = address;
    stats_.reason = "it has yet to answer";
  }

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }
  [[nodiscard]] bool connected() const noexcept { return state_ != State::disconnected; }
  [[nodiscard]] bool has_status() const noexcept { return state_ >= State::identified; }
  [[nodiscard]] bool ready() const noexcept { return state_ == State::ready; }
  [[nodiscard]] bool refused() const noexcept { return failure_ > Failure::unreachable; }
  /// It has answered or failed at least once.
  [[nodiscard]] bool tried() const noexcept { return has_status() || failure_ != Failure::none; }

  /// The id is 0 while it is disconnected.
  [[nodiscard]] WorkerId id() const noexcept { return id_; }
  [[nodiscard]] const std::string& address() const noexcept { return stats_.address; }
  /// The rates and times are left for the caller to fill in.
  [[nodiscard]] const headrace::feed::WorkerStats& stats() const noexcept { return stats_; }
  [[nodiscard]] double recent_batches() const noexcept { return recent_batches_; }

  /// Says why it is of no use, or else why it was last lost.
  [[nodiscard]] std::string complaint() const {
    if (!ready()) return stats_.reason;
    if (stats_.threads == 0) return "none of its threads is in run, or it is draining";
    return last_loss_.empty() ? "it is connected" : last_loss_;
  }

  // These four give what its latest `Status` said.
  [[nodiscard]] const ServedDataset& dataset() const noexcept { return dataset_; }
  [[nodiscard]] std::uint64_t identity() const noexcept { return identity_; }
  [[nodiscard]] bool reports() const noexcept { return reports_; }
  [[nodiscard]] bool takes_arguments() const noexcept { return takes_arguments_; }

  /// They outlast a connection, since a worker's siblings go on while it restarts.
  [[nodiscard]] const PortOffsets& siblings() const noexcept { return siblings_; }

  [[nodiscard]] FeedConnection& connection() noexcept {
    HEADRACE_ASSERT(connected(), "a worker that is disconnected has no connection");
    return *connection_;
  }

  /// Dials the worker under this id, unless it is too soon after the last try.
  void dial_if_due(AnyNode& node, WorkerId id, Instant now) {
    const auto longest_pause = std::chrono::milliseconds{refused() ? 2000 : 500};
    if (tried() && now < redial_.due(now, longest_pause)) return;
    redial_.on_attempt(now);
    try {
      connection_.emplace(node.connect(address()), max_header);
    } catch (const Error& error) {
      stats_.reason = error.what();
      if (failure_ == Failure::none) failure_ = Failure::unreachable;
      return;
    }
    id_ = id;
    quiet_since_ = now;
    bytes_received_ = 0;
    enter(State::connecting);
  }

  void on_heard(Instant now) noexcept { quiet_since_ = now; }

  /// Gives false if the status is invalid.
  bool on_status(const Status& status) {
    if (status.batches == 0 || status.dataset.size() > max_dataset_name) return false;
    dataset_ = {std::string{status.dataset}, {fingerprint(status.dataset), status.batches}};
    identity_ = status.identity;
    reports_ = status.reports;
    takes_arguments_ = status.takes_arguments;
    has_siblings_ = status.has_siblings;
    stats_.threads = static_cast<std::uint32_t>(std::min<std::uint64_t>(status.threads, 65536));
    if (state_ != State::connecting) return true;
    failure_ = Failure::none;
    enter(State::identified);
    return true;
  }

  /// Gives false unless they were asked for.
  bool on_siblings(const Siblings& siblings) {
    if (!ready() || !std::exchange(owes_siblings_, false)) return false;
    siblings_ = siblings.offsets;
    return true;
  }

  /// Pings a worker that owes an answer, and says whether it has been silent for `timeout`. Its progress
  /// thread answers however long its callback takes.
  bool check_silence(bool has_requests, Duration timeout, Instant now) {
    const bool owes_answer = !has_status() || has_requests;
    if (!owes_answer || !has_opened(connection().channel())) quiet_since_ = now;
    const Duration ping_interval = std::min<Duration>(timeout / 4, std::chrono::milliseconds{500});
    if (now - std::max(quiet_since_, last_ping_) > ping_interval) {
      last_ping_ = now;
      if (!connection().congested()) connection().send(Ping{});
      // On a slow link, the answer may be behind much payload.
      const std::uint64_t bytes = connection().channel().stats().bytes_received;
      if (bytes != bytes_received_) quiet_since_ = now;
      bytes_received_ = bytes;
    }
    return now - quiet_since_ > timeout;
  }

  /// Says whether no payload has come for `timeout`, though some has been due all that time, since
  /// `due_since`.
  bool check_stall(Instant due_since, Duration timeout, Instant now) {
    if (due_since == never || now - std::max(due_since, payload_checked_) < timeout / 8) return false;
    const std::uint64_t bytes = connection().payload_received();
    if (bytes != payload_received_) payload_moved_ = now;
    payload_received_ = bytes;
    payload_checked_ = now;
    // One that has stopped answering too is left to `check_silence`, which names the cause better.
    return now - std::max(due_since, payload_moved_) > timeout && now - quiet_since_ < timeout / 2;
  }

  void admit() {
    stats_.reason.clear();
    stats_.transport.clear();
    for (const RailStats& rail : connection().channel().stats().rails)
      append_item(stats_.transport, rail.transport, "+");
    enter(State::ready);
    owes_siblings_ = has_siblings_;
    if (has_siblings_) return connection().send(ListSiblings{});
    siblings_.clear();
  }

  void disconnect(Failure failure, std::string reason) {
    if (ready() && failure == Failure::unreachable) {
      ++stats_.losses;
      last_loss_ = reason;
    }
    failure_ = failure;
    stats_.reason = std::move(reason);
    connection_.reset();
    id_ = 0;
    enter(State::disconnected);
  }

  void count_batch(std::size_t bytes, bool lent) noexcept {
    ++stats_.batches;
    ++recent_batches_;
    stats_.bytes += bytes;
    if (lent) stats_.bytes_lent += bytes;
  }

  void decay_recent_batches(double factor) noexcept { recent_batches_ *= factor; }

 private:
  void enter(State next) noexcept {
    HEADRACE_ASSERT(
        next == State::disconnected ? connected() : static_cast<int>(next) == static_cast<int>(state_) + 1,
        "a worker goes through its states in order, until it is disconnected");
    HEADRACE_ASSERT(connection_.has_value() == (next != State::disconnected),
                    "a worker has a connection unless it is disconnected");
    using headrace::feed::WorkerState;
    state_ = next;
    stats_.state = ready() ? WorkerState::ready : refused() ? WorkerState::refused : WorkerState::connecting;
  }

  State state_ = State::disconnected;
  Failure failure_ = Failure::none;
  WorkerId id_ = 0;
  std::optional<FeedConnection> connection_;
  Backoff redial_;
  ServedDataset dataset_;
  std::uint64_t identity_ = 0;
  bool reports_ = false;
  bool takes_arguments_ = false;
  bool has_siblings_ = false;
  bool owes_siblings_ = false;
  PortOffsets siblings_;
  /// This is when it was last heard, or last had nothing to answer.
  Instant quiet_since_;
  Instant last_ping_;
  std::uint64_t bytes_received_ = 0;
  /// These give the count of payload when it was last looked at, that time, and when it had last changed.
  std::uint64_t payload_received_ = 0;
  Instant payload_checked_;
  Instant payload_moved_;
  headrace::feed::WorkerStats stats_;
  std::string last_loss_;
  double recent_batches_ = 0;
};

}  // namespace headrace::detail::feed
