#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/batch_request.hpp"
#include "headrace/feed/plan/step.hpp"

namespace headrace::detail::feed {

/// Remembers the batches that workers were lost or hung on, from one plan to the next, and decides which are
/// to blame. A worker has many batches when it dies, and may die for its own reasons. So a batch is blamed
/// only when it has been on two lost workers, and a third that made nothing else is lost while the fleet
/// lives on.
class Suspects {
 public:
  enum class Verdict : std::uint8_t {
    /// It is asked for like any other.
    ordinary,
    /// It is not asked for until it is clear whether more workers are going.
    wait,
    /// Its next try must be made alone.
    isolate,
    /// It kills its workers. This is said once.
    to_blame,
    /// It has been blamed, and is tried again only alone and on a worker that has joined since.
    blamed,
  };

  [[nodiscard]] std::uint32_t losses(BatchKey batch) const noexcept {
    const auto found = records_.find(batch);
    return found != records_.end() ? found->second.losses() : 0;
  }

  /// Says when a worker was last lost with this batch, which must have losses.
  [[nodiscard]] Instant last_loss(BatchKey batch) const { return records_.at(batch).last_loss; }
  [[nodiscard]] bool contains(BatchKey batch) const noexcept { return records_.contains(batch); }

  /// Lists the first few batches that have been on two lost workers.
  [[nodiscard]] std::string describe() const {
    std::string text;
    for (const auto& [batch, record] : records_) {
      if (record.losses() + 1 < max_cost || text.size() > 200) continue;
      append_item(text,
                  "batch " + std::to_string(batch.id.index) + " of epoch " + std::to_string(batch.id.epoch),
                  ", ");
    }
    return text;
  }

  /// This comes before `on_loss` for each of the worker's batches. It leaves `survivors`.
  void on_worker_died(Instant now, std::size_t survivors) {
    while (!deaths_.empty() && now - deaths_.front() > longest_wait) deaths_.pop_front();
    fleet_ = survivors + deaths_since(now - quiet_time);
    deaths_.push_back(now);
  }

  /// The loss is `conclusive` if no other batch can have caused it. It stands unless the worker of that
  /// `identity` comes back, or for good if that is 0.
  void on_loss(BatchKey batch, Instant now, bool conclusive, std::uint64_t identity) {
    Record& record = records_[batch];
    record.last_loss = now;
    record.lost_workers.push_back(identity);
    if (!conclusive) return;
    record.state = State::accused;
    record.other_workers = fleet_;
  }

  /// A worker that was lost and has come back did not die, so no batch killed it.
  void on_worker_joined(std::uint64_t identity) noexcept {
    if (identity == 0) return;
    for (auto& [batch, record] : records_) {
      if (record.losses() != 0 && record.lost_workers.back() == identity) record.state = State::suspected;
      std::erase(record.lost_workers, identity);
    }
  }

  void on_hung(BatchKey batch) { records_.try_emplace(batch); }
  void forget(BatchKey batch) noexcept { records_.erase(batch); }

  /// Forgets all but this epoch and the next.
  void keep_epoch(std::uint64_t epoch, Opening opening) noexcept {
    std::erase_if(records_, [&](const auto& entry) {
      return entry.first.opening != opening || entry.first.id.epoch - epoch > 1;
    });
  }

  /// Says what is to become of a batch that nobody is making.
  Verdict judge(BatchKey batch, Instant now) noexcept {
    const auto found = records_.find(batch);
    if (found == records_.end()) return Verdict::ordinary;
    Record& record = found->second;
    if (record.state == State::blamed) return Verdict::blamed;
    if (record.state == State::accused) {
      if (now - record.last_loss < quiet_time) return Verdict::wait;
      const bool excused = record.losses() < max_losses && went_with_fleet(record);
      record.state = excused ? State::suspected : State::blamed;
      if (!excused) return Verdict::to_blame;
    }
    if (record.losses() + 1 < max_cost) return Verdict::ordinary;
    const bool quiet = now - deaths_.back() >= quiet_time;
    return quiet || now - record.last_loss >= longest_wait ? Verdict::isolate : Verdict::wait;
  }

 private:
  /// Workers that die within this time of each other may have a common cause.
  static constexpr Duration quiet_time = std::chrono::milliseconds{500};
  /// A worker that keeps dying must not hold a suspect up for ever.
  static constexpr Duration longest_wait = std::chrono::seconds{5};
  /// Where every batch kills its worker, the fleet always dies together. So the excuse has a limit.
  static constexpr std::uint32_t max_losses = 16;

  enum class State : std::uint8_t { suspected, accused, blamed };

  struct Record {
    [[nodiscard]] std::uint32_t losses() const noexcept {
      return static_cast<std::uint32_t>(lost_workers.size());
    }

    State state = State::suspected;
    /// These are their identities, in order.
    std::vector<std::uint64_t> lost_workers;
    Instant last_loss;
    /// There were this many just before it was accused.
    std::size_t other_workers = 0;
  };

  [[nodiscard]] std::size_t deaths_since(Instant start) const noexcept {
    return static_cast<std::size_t>(deaths_.end() - std::ranges::lower_bound(deaths_, start));
  }

  /// Says whether at least half of the other workers died at about the same time as the batch's own.
  [[nodiscard]] bool went_with_fleet(const Record& record) const noexcept {
    const std::size_t deaths = deaths_since(record.last_loss - quiet_time);
    return deaths > 1 && 2 * (deaths - 1) >= record.other_workers;
  }

  std::map<BatchKey, Record> records_;
  /// These are the recent times at which a worker died, in order.
  std::deque<Instant> deaths_;
  /// This counts the other workers that were alive shortly before the latest death.
  std::size_t fleet_ = 0;
};

}  // namespace headrace::detail::feed
