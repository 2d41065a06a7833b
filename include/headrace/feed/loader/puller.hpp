#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iterator>
#include <map>
#include <memory>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "headrace/feed/loader/assigner.hpp"
#include "headrace/feed/loader/batch_pool.hpp"

namespace headrace::detail::feed {

/// A loader's requests, from asking a worker for a step until its batch has landed. A step may be asked of
/// several; the first copy to land is kept. All calls are on the progress thread.
class Puller {
 public:
  Puller(WorkerTable& roster, StepWindow& window, BatchPool& storage,
         const headrace::feed::LoaderOptions& options, headrace::feed::LoaderStats& counts) noexcept
      : roster_{roster},
        window_{window},
        storage_{storage},
        counts_{counts},
        share_{options.seed, options.rank, options.world_size, options.pad},
        on_error_{options.on_error},
        retries_{options.retries} {}

  [[nodiscard]] bool idle() const noexcept { return pulls_.empty(); }

  /// Whether payload is on its way, for any step or for the first.
  [[nodiscard]] bool fetching(bool first_only = false) const noexcept {
    return std::ranges::any_of(pulls_, [&](const auto& entry) {
      const Pull& pull = entry.second;
      return pull.stage == Stage::fetching &&
             (!first_only ||
              (!window_.wants().empty() && pull.result->step == window_.wants().begin()->first));
    });
  }

  /// False for an invalid message. One about a request that is not found has crossed a `drop`.
  bool hear(RemoteWorker& from, const Message& message, ConstBytes tail, Instant now) {
    const auto at = pulls_.find(message.request);
    if (at == pulls_.end()) return message.kind > Say::status && message.kind <= Say::evicted;
    Pull& pull = at->second;
    if (pull.supplier != &from ||
        pull.stage != (message.kind == Say::evicted ? Stage::fetching : Stage::asked))
      return false;
    if (message.kind == Say::ready) return on_ready(at, message, tail, now);
    if (message.kind == Say::failed) {
      ++from.failures;
      from.failed_at = now;
      on_failure(
          pull, "on " + from.stats.address + ": " + printable_lines(as_text(tail).substr(0, max_error_text)));
    }
    end(at);
    return message.kind == Say::failed || message.kind == Say::evicted;
  }

  /// The worker's connection has been closed.
  void lose(const RemoteWorker& lost, bool died) {
    for (auto at = pulls_.begin(); at != pulls_.end();) {
      if (at->second.supplier != &lost) {
        ++at;
        continue;
      }
      StepWindow::Want* const want = want_of(at->second);
      // Otherwise a batch that crashes its worker would go round for ever, where workers are restarted.
      if (died && want != nullptr && at->second.stage == Stage::asked && ++want->losses >= max_losses)
        on_failure(at->second,
                   "because " + std::to_string(want->losses) + " workers were lost while they made it");
      at = end(at);
    }
  }

  /// Drops the window's steps. Payload that is on its way cannot be called back, and is thrown away later.
  void abandon() {
    for (auto at = pulls_.begin(); at != pulls_.end();)
      at = at->second.stage == Stage::fetching ? std::next(at) : drop(at);
    for (auto& [step, want] : window_.wants()) release(std::move(want.result));
    window_.wants().clear();
    window_.halt();
  }

  /// Frees a parcel's memory, here or at its worker.
  void release(std::unique_ptr<StepResult> result) {
    if (!result) return;
    storage_.release(*result);
    if (result->lent_request == 0) return;
    for (auto& [address, supplier] : roster_.suppliers()) {
      if (supplier.connection == result->connection && supplier.line)
        supplier.line->say({Say::drop, result->lent_request});
    }
  }

  /// Takes in the payload that has arrived.
  void collect(Instant now) {
    for (auto at = pulls_.begin(); at != pulls_.end();) {
      Pull& pull = at->second;
      if (pull.stage != Stage::fetching || !is_done(pull.receive)) {
        ++at;
        continue;
      }
      const Result got = pull.receive.cancel();
      if (got.error || got.size != pull.size) {
        pull.supplier->line->fail(got.error ? got.error : make_error_code(Errc::protocol_violation));
        if (StepWindow::Want* const want = want_of(pull); want != nullptr && got.error == Errc::gpu_failure)
          fail(*want, pull, std::make_exception_ptr(Error{got.error, pull.supplier->line->fault()}));
      } else {
        pull.supplier->pace.on_fetched(now, pull.since);
        keep(pull);
      }
      at = end(at);
    }
  }

  /// Borrows or fetches what is on offer, earliest step first. False if the trainer's next batch has no room.
  bool land(Instant now, std::size_t prefetch) {
    offered_.clear();
    for (auto at = pulls_.begin(); at != pulls_.end(); ++at) {
      if (at->second.stage == Stage::offered) offered_.push_back(at);
    }
    std::ranges::sort(offered_, {},
                      [](Pulls::iterator at) { return std::pair{at->second.result->step, at->first}; });
    if (!offered_.empty()) take_stock();
    bool room = true;
    Earlier earlier;
    auto want = window_.wants().begin();
    for (const Pulls::iterator at : offered_) {
      const std::uint64_t step = window_.ordered() ? at->second.result->step : 0;
      for (; want != window_.wants().end() && want->first < step; ++want) {
        earlier.missing += want->second.result ? 0U : 1U;
        earlier.unplaced += want->second.result || want->second.fetching ? 0U : 1U;
      }
      room &= land(at, now, prefetch, earlier);
    }
    return room;
  }

  /// Frees the latest batch that waits for an earlier one, to be asked for again. False if there is none.
  bool evict() {
    for (auto& [step, want] : std::views::reverse(window_.wants())) {
      if (!want.result || want.result->bytes.empty()) continue;
      release(std::move(want.result));
      return true;
    }
    return false;
  }

  /// Asks for the steps that nobody is making. With `urgent`, also for those that straggle.
  void ask(Instant now, bool urgent) {
    take_stock();
    std::size_t stragglers = urgent ? max_stragglers : 0;
    for (auto& [step, want] : window_.wants()) {
      if (want.result || want.offered) continue;
      const bool copy = !want.live.empty();
      if (copy && (stragglers == 0 || !straggles(want, now, {}))) continue;
      stragglers -= copy ? 1U : 0U;
      const Choice choice = choose(want, now);
      if (choice.supplier != nullptr && (!copy || straggles(want, now, choice.forecast)))
        start(step, want, *choice.supplier, now);
    }
  }

 private:
  /// A step is made alone after a few lost workers, so that the steps queued with it are not blamed too.
  static constexpr std::uint32_t losses_before_trial = 3;
  static constexpr std::uint32_t max_losses = 16;
  /// How many late steps one turn looks at.
  static constexpr std::size_t max_stragglers = 64;

  /// The steps that the trainer needs before some other: those not here yet, and those with no room either.
  struct Earlier {
    std::size_t missing = 0;
    std::size_t unplaced = 0;
  };

  enum class Stage : std::uint8_t { asked, offered, fetching };

  struct Pull {
    RemoteWorker* supplier = nullptr;
    Stage stage = Stage::asked;
    Instant since;
    /// It names the step. It has memory from `fetching` on.
    std::unique_ptr<StepResult> result;
    std::size_t size = 0;
    bool deferred = false;
    /// The worker's memory, if that may be borrowed.
    BlockRef view;
    Request receive;
  };

  /// By request.
  using Pulls = std::map<std::uint64_t, Pull>;

  [[nodiscard]] StepWindow::Want* want_of(const Pull& pull) const noexcept {
    return window_.open(pull.result->generation, pull.result->step);
  }

  Choice choose(const StepWindow::Want& want, Instant now) {
    const auto among = [](const std::vector<std::uint64_t>& connections, const RemoteWorker& supplier) {
      return std::ranges::find(connections, supplier.connection) != connections.end();
    };
    const auto untried = [&](const auto& entry) {
      return entry.second.usable() && !among(want.failed_on, entry.second);
    };
    const bool avoid = !want.live.empty() || std::ranges::any_of(roster_.suppliers(), untried);
    return choose_supplier(roster_.suppliers(), now, want.asked == 0, [&](const RemoteWorker& supplier) {
      return !among(want.live, supplier) && !(avoid && among(want.failed_on, supplier)) &&
             !supplier.load.on_trial && (want.losses < losses_before_trial || supplier.load.unmade == 0);
    });
  }

  /// Counted afresh each turn, so that no count can drift.
  void take_stock() {
    for (auto& [address, supplier] : roster_.suppliers()) supplier.load = {};
    for (auto& [step, want] : window_.wants()) {
      want.live.clear();
      want.offered = want.fetching = false;
    }
    for (const auto& [request, pull] : pulls_) count(pull);
  }

  void count(const Pull& pull) {
    Pace::Load& load = pull.supplier->load;
    ++load.requests;
    if (pull.stage == Stage::fetching) load.oldest_fetch = std::min(load.oldest_fetch, pull.since);
    if (pull.stage == Stage::asked) {
      ++load.unmade;
      load.oldest = std::min(load.oldest, pull.since);
    }
    if (StepWindow::Want* const want = want_of(pull)) {
      want->live.push_back(pull.result->connection);
      load.on_trial |= pull.stage == Stage::asked && want->losses >= losses_before_trial;
      want->fetching |= pull.stage == Stage::fetching;
      want->offered |= pull.stage == Stage::offered;
      want->stirred = std::max(want->stirred, pull.since);
    }
  }

  void start(std::uint64_t step, StepWindow::Want& want, RemoteWorker& supplier, Instant now) {
    const headrace::feed::BatchId id{share_.seed, window_.epoch(),
                                     share_.index(step, roster_.dataset().batches)};
    Pull& pull = pulls_[++last_request_];
    pull.supplier = &supplier;
    pull.since = now;
    pull.result = std::make_unique<StepResult>();
    pull.result->generation = window_.generation();
    pull.result->step = step;
    pull.result->id = id;
    pull.result->connection = supplier.connection;
    counts_.asked_again += want.asked++ != 0 ? 1U : 0U;
    count(pull);
    supplier.line->say(
        {Say::ask, last_request_, id.seed, id.epoch, id.index, step << 1 | (storage_.borrows() ? 1U : 0U)});
  }

  Pulls::iterator end(Pulls::iterator at) {
    at->second.receive = {};
    release(std::move(at->second.result));
    return pulls_.erase(at);
  }

  Pulls::iterator drop(Pulls::iterator at) {
    at->second.supplier->line->say({Say::drop, at->first});
    return end(at);
  }

  bool on_ready(Pulls::iterator at, const Message& message, ConstBytes tail, Instant now) {
    Pull& pull = at->second;
    std::optional<Header> header = Header::parse(tail, message.a);
    if (!header) return false;
    pull.supplier->failures = 0;
    pull.supplier->pace.on_made(now, pull.since, Duration{static_cast<Duration::rep>(message.b)});
    pull.result->header = std::move(*header);
    pull.size = message.a;
    pull.stage = Stage::offered;
    // Without the view, the batch is fetched like any other.
    if (message.c != 0 && storage_.borrows())
      pull.view = import_region(pull.supplier->line->channel(), message.c);
    return !pull.view || pull.size <= pull.view.get()->bytes.size();
  }

  bool land(Pulls::iterator at, Instant now, std::size_t prefetch, Earlier earlier) {
    Pull& pull = at->second;
    StepWindow::Want* const want = want_of(pull);
    if (want == nullptr) {
      ++counts_.late_copies;
      drop(at);
      return true;
    }
    const bool borrowed = static_cast<bool>(pull.view);
    try {
      storage_.expect(pull.size, prefetch);
      // A later batch must leave room for those that the trainer needs first.
      if (!storage_.place(*pull.result, pull.size, earlier.unplaced * storage_.largest(), pull.view)) {
        if (!std::exchange(pull.deferred, true)) pull.supplier->line->say({Say::defer, at->first});
        return earlier.missing != 0;
      }
    } catch (const Error&) {
      fail(*want, pull, std::current_exception());
      drop(at);
      return true;
    }
    if (borrowed || pull.size == 0) {
      pull.result->lent_request = borrowed ? at->first : 0;
      keep(pull);
      borrowed ? end(at) : drop(at);
      return true;
    }
    Block& lease = *pull.result->memory.get();
    pull.stage = Stage::fetching;
    want->fetching = true;
    pull.since = now;
    pull.receive = pull.supplier->line->channel().recv(
        Tag{at->first}, Internals::make<Slice>(Piece{lease.bytes.data(), pull.size, &lease}));
    pull.supplier->line->say({Say::fetch, at->first});
    return true;
  }

  /// The pull's batch has landed, and the pull is about to end.
  void keep(Pull& pull) {
    StepWindow::Want* const want = want_of(pull);
    counts_.late_copies += want == nullptr ? 1U : 0U;
    if (want == nullptr) return;
    headrace::feed::WorkerStats& stats = pull.supplier->stats;
    ++stats.batches;
    ++pull.supplier->recent_batches;
    stats.bytes += pull.size;
    stats.bytes_lent += pull.result->lent_request != 0 ? pull.size : 0;
    want->result = std::move(pull.result);
  }

  /// Gives the step an outcome with no batch: this error, or with none, a skip.
  static void fail(StepWindow::Want& want, const Pull& pull, std::exception_ptr error) {
    want.result = std::make_unique<StepResult>();
    want.result->generation = pull.result->generation;
    want.result->step = pull.result->step;
    want.result->skipped = error == nullptr;
    want.result->error = std::move(error);
  }

  void on_failure(const Pull& pull, const std::string& text) {
    using headrace::feed::OnError;
    const auto error = Internals::make<headrace::feed::BatchError>(pull.result->id, text);
    ++counts_.failures;
    counts_.last_failure = error.what();
    StepWindow::Want* const want = want_of(pull);
    if (want == nullptr) return;
    if (std::ranges::count(want->failed_on, pull.result->connection) == 0)
      want->failed_on.push_back(pull.result->connection);
    // A spare copy, asked of a broken worker, must not cost a batch that a sound one is making.
    const auto other = [&](const auto& entry) {
      return &entry.second != &pull && want_of(entry.second) == want;
    };
    if (want->asked > 1 && std::ranges::any_of(pulls_, other)) return;
    if (on_error_ != OnError::retry || ++want->failures > retries_)
      fail(*want, pull, on_error_ == OnError::skip ? nullptr : std::make_exception_ptr(error));
  }

  WorkerTable& roster_;
  StepWindow& window_;
  BatchPool& storage_;
  headrace::feed::LoaderStats& counts_;
  const Shard share_;
  const headrace::feed::OnError on_error_;
  const std::uint32_t retries_;
  std::uint64_t last_request_ = 0;
  Pulls pulls_;
  std::vector<Pulls::iterator> offered_;
};

}  // namespace headrace::detail::feed
