#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "headrace/feed/format/header.hpp"
#include "headrace/feed/loader/name_resolver.hpp"
#include "headrace/feed/plan/pace.hpp"
#include "headrace/feed/plan/saved_state.hpp"
#include "headrace/feed/protocol/connection.hpp"
#include "headrace/feed/types/options.hpp"
#include "headrace/feed/types/stats.hpp"
#include "headrace/schedule/backoff.hpp"

namespace headrace::detail::feed {

using headrace::feed::WorkerState;

/// One worker, as a loader sees it.
struct RemoteWorker {
  headrace::feed::WorkerStats stats;
  /// Numbers the present connection. Zero when there is none.
  std::uint64_t connection = 0;
  std::optional<FeedConnection> line;
  Backoff redial;
  /// It has answered or failed at least once.
  bool tried = false;
  /// While it is refused for its dataset or its key: `dataset_mismatch` or `wrong_key`.
  Errc refusal{};

  /// What it said of itself on this connection. No batches: nothing yet.
  Dataset dataset;
  std::string dataset_name;
  std::uint64_t identity = 0;

  Pace pace;
  Pace::Load load;
  /// Exceptions in its code since its last good batch, and when the latest came.
  std::uint32_t failures = 0;
  Instant failed_at;
  /// A count that fades.
  double recent_batches = 0;
  /// When it was last heard or had nothing to answer, and when it was last asked for a sign of life.
  Instant quiet_since;
  Instant pinged;
  std::uint64_t bytes_seen = 0;

  [[nodiscard]] bool ready() const noexcept { return stats.state == WorkerState::ready; }
  [[nodiscard]] bool usable() const noexcept { return ready() && stats.threads != 0; }

  /// After a failure it is tried with one batch at a time, and half as often after each further one.
  [[nodiscard]] bool shunned(Instant now) const noexcept {
    const Duration pause = std::chrono::milliseconds{50} * (1 << std::min(failures, 10U));
    return failures != 0 && (load.unmade != 0 || now - failed_at < pause);
  }
};

/// A loader's connections to its workers: it dials them, admits those that serve the right dataset, and gives
/// up those that die or fall silent, to dial them again.
class WorkerTable {
 public:
  /// By address.
  using Suppliers = std::map<std::string, RemoteWorker>;

  WorkerTable(AnyNode& node, const headrace::feed::LoaderOptions& options)
      : node_{node}, directory_{node}, wanted_name_{options.dataset}, timeout_{options.worker_timeout} {}

  [[nodiscard]] Suppliers& suppliers() noexcept { return suppliers_; }
  [[nodiscard]] NameResolver& directory() noexcept { return directory_; }
  [[nodiscard]] Dataset dataset() const noexcept { return dataset_; }

  [[nodiscard]] bool any_usable() const noexcept {
    return std::ranges::any_of(suppliers_, [](const auto& entry) { return entry.second.usable(); });
  }

  /// Some workers have answered, and all of those are refused.
  [[nodiscard]] bool all_refused() const noexcept {
    const auto misfit = [](const auto& entry) { return entry.second.refusal == Errc::dataset_mismatch; };
    return std::ranges::any_of(suppliers_, misfit) &&
           std::ranges::none_of(suppliers_, [](const auto& entry) { return entry.second.ready(); });
  }

  /// There are workers, and none has this end's key.
  [[nodiscard]] bool all_locked() const noexcept {
    return !suppliers_.empty() && std::ranges::all_of(suppliers_, [](const auto& entry) {
      return entry.second.refusal == Errc::wrong_key;
    });
  }

  /// No worker is yet to be reached.
  [[nodiscard]] bool none_pending() const noexcept {
    return !directory_.changed() && std::ranges::none_of(directory_.names(), [](const auto& entry) {
      return entry.second.addresses.empty();
    }) && std::ranges::none_of(suppliers_, [](const auto& entry) {
      return entry.second.stats.state == WorkerState::connecting;
    });
  }

  /// Only workers of this dataset are admitted from now on.
  void require(Dataset dataset) noexcept { dataset_ = dataset; }

  /// What is wrong with each worker.
  [[nodiscard]] std::string complaints() const {
    std::string text;
    const auto add = [&](const std::string& who, const std::string& why) {
      if (text.size() < 1000) append_item(text, why.starts_with(who) ? why : who + ": " + why, "; ");
    };
    for (const auto& [name, found] : directory_.names()) {
      if (found.addresses.empty()) add(name, found.why_none);
    }
    for (const auto& [address, supplier] : suppliers_)
      add(address, supplier.ready() ? "none of its threads is in run" : supplier.stats.reason);
    return text.empty() ? "the loader has none" : text;
  }

  /// Passes messages about requests to `hear(supplier, message, tail)`, and calls `lose(supplier, died)` once
  /// a connection has been closed.
  template <class Hear, class Lose>
  void tend(Instant now, Hear hear, Lose lose) {
    const auto hang_up = [&](RemoteWorker& supplier, const std::string& why,
                             WorkerState state = WorkerState::connecting) {
      const bool died = supplier.ready() && state == WorkerState::connecting;
      supplier.stats.losses += died ? 1U : 0U;
      supplier.stats.state = state;
      supplier.stats.reason = why;
      supplier.line.reset();
      supplier.tried = true;
      supplier.dataset = {};
      lose(supplier, died);
      supplier.connection = 0;
    };
    if (directory_.tend(now, !any_usable())) follow_directory(hang_up);
    for (auto& [address, supplier] : suppliers_) {
      if (!supplier.line) dial(supplier, now);
      if (!supplier.line) continue;
      supplier.line->hear_all([&, &from = supplier](const Message& message, ConstBytes tail) {
        from.quiet_since = now;
        return message.kind == Say::status ? on_status(from, message, tail)
                                           : from.ready() && hear(from, message, tail);
      });
      std::string why = supplier.line->fault();
      if (why.empty()) why = check_silence(supplier, now);
      if (why.empty()) continue;
      const bool locked = error_of(supplier.line->channel()) == Errc::wrong_key;
      supplier.refusal = locked ? Errc::wrong_key : Errc{};
      hang_up(supplier, why, locked ? WorkerState::refused : WorkerState::connecting);
    }
    if (dataset_.batches == 0) choose_dataset(now);
    for (auto& [address, supplier] : suppliers_) {
      if (supplier.dataset.batches == 0) continue;
      std::string why = objection(supplier);
      supplier.refusal = why.empty() ? Errc{} : Errc::dataset_mismatch;
      if (why.empty()) why = find_twin(supplier);
      if (!why.empty()) {
        hang_up(supplier, why, WorkerState::refused);
      } else if (!supplier.ready() && dataset_.batches != 0) {
        admit(supplier);
      }
    }
  }

 private:
  template <class HangUp>
  void follow_directory(HangUp hang_up) {
    std::set<std::string> listed;
    for (const auto& [name, found] : directory_.names())
      listed.insert(found.addresses.begin(), found.addresses.end());
    for (auto at = suppliers_.begin(); at != suppliers_.end();) {
      if (listed.erase(at->first) != 0) {
        ++at;
      } else {
        hang_up(at->second, "it was removed", WorkerState::refused);
        at = suppliers_.erase(at);
      }
    }
    for (const std::string& address : listed) {
      suppliers_[address].stats.address = address;
      suppliers_[address].stats.reason = "it has yet to answer";
    }
  }

  void dial(RemoteWorker& supplier, Instant now) {
    const auto longest = std::chrono::milliseconds{supplier.stats.state == WorkerState::refused ? 2000 : 500};
    if (supplier.tried && now < supplier.redial.due(now, longest)) return;
    supplier.redial.on_try(now);
    try {
      supplier.line.emplace(node_.connect(supplier.stats.address), max_header);
    } catch (const Error& error) {
      supplier.stats.reason = error.what();
      supplier.tried = true;
      return;
    }
    supplier.connection = ++connections_;
    supplier.quiet_since = now;
    supplier.pace = {};
    supplier.failures = 0;
    supplier.bytes_seen = 0;
  }

  static bool on_status(RemoteWorker& supplier, const Message& message, ConstBytes name) {
    const Dataset dataset{fingerprint(as_text(name)), message.b};
    if (message.request != protocol || dataset.batches == 0 || name.size() > max_dataset_name) return false;
    supplier.tried = true;
    supplier.dataset = dataset;
    supplier.dataset_name = as_text(name);
    supplier.identity = message.a;
    supplier.stats.threads = static_cast<std::uint32_t>(std::min<std::uint64_t>(message.c, 65536));
    return true;
  }

  /// Gives why the worker is to be given up, if it is. Its progress thread answers however long its callback
  /// takes.
  std::string check_silence(RemoteWorker& supplier, Instant now) const {
    const bool owes = supplier.dataset.batches == 0 || supplier.load.requests != 0;
    if (!owes || !has_opened(supplier.line->channel())) supplier.quiet_since = now;
    if (now - std::max(supplier.quiet_since, supplier.pinged) >
        std::min<Duration>(timeout_ / 4, std::chrono::milliseconds{500})) {
      supplier.pinged = now;
      if (!supplier.line->congested()) supplier.line->say({Say::ping});
      // On a slow link, the answer may be behind much payload.
      const std::uint64_t bytes = supplier.line->channel().stats().bytes_received;
      if (std::exchange(supplier.bytes_seen, bytes) != bytes) supplier.quiet_since = now;
    }
    return now - supplier.quiet_since > timeout_ ? "it was silent for " + format_duration(timeout_) : "";
  }

  /// Waits a moment for all to answer, so that the choice does not depend on which is quickest.
  void choose_dataset(Instant now) {
    std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> votes;
    bool all_tried =
        std::ranges::all_of(directory_.names(), [](const auto& entry) { return entry.second.looked_up; });
    Dataset leader;
    std::size_t most = 0;
    for (const auto& [address, supplier] : suppliers_) {
      all_tried &= supplier.tried;
      if (supplier.dataset.batches == 0 || !objection(supplier).empty()) continue;
      if (const std::size_t count = ++votes[{supplier.dataset.name, supplier.dataset.batches}];
          count > most) {
        most = count;
        leader = supplier.dataset;
      }
    }
    first_answer_ = most == 0 ? never : std::min(first_answer_, now);
    if (most != 0 && (all_tried || now - first_answer_ > std::chrono::milliseconds{500})) dataset_ = leader;
  }

  [[nodiscard]] std::string objection(const RemoteWorker& supplier) const {
    const auto serves = [&] {
      return "it serves the dataset " + in_quotes(supplier.dataset_name) + " of " +
             std::to_string(supplier.dataset.batches) + " batches, not ";
    };
    if (!wanted_name_.empty() && supplier.dataset_name != wanted_name_)
      return serves() + in_quotes(wanted_name_);
    if (dataset_.batches != 0 && supplier.dataset != dataset_) {
      const std::string name =
          fingerprint(admitted_name_) == dataset_.name ? in_quotes(admitted_name_) : "this run's";
      return serves() + name + " of " + std::to_string(dataset_.batches);
    }
    return "";
  }

  /// A name may lead to one worker by both IPv4 and IPv6.
  [[nodiscard]] std::string find_twin(const RemoteWorker& supplier) const {
    if (supplier.ready()) return "";
    for (const auto& [address, other] : suppliers_) {
      if (other.ready() && other.identity == supplier.identity) return "it is the worker at " + address;
    }
    return "";
  }

  void admit(RemoteWorker& supplier) {
    admitted_name_ = supplier.dataset_name;
    supplier.stats.state = WorkerState::ready;
    supplier.stats.reason.clear();
    supplier.stats.transport.clear();
    for (const RailStats& rail : supplier.line->channel().stats().rails)
      append_item(supplier.stats.transport, rail.transport, "+");
  }

  AnyNode& node_;
  NameResolver directory_;
  const std::string wanted_name_;
  const Duration timeout_;
  Suppliers suppliers_;
  std::uint64_t connections_ = 0;
  Dataset dataset_;
  std::string admitted_name_;
  Instant first_answer_ = never;
};

}  // namespace headrace::detail::feed
