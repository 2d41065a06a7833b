// The feed's actors: workers, and trainers that must get each sound batch once, in order and intact.
#pragma once

#include <deque>
#include <headrace/feed.hpp>

#include "soak/nodes.hpp"
#include "soak/throttle.hpp"

namespace test::soak {

inline constexpr std::uint64_t epoch_length = 97;

struct BatchContent {
  explicit BatchContent(hr::feed::BatchId id) {
    Random random = random_for({id.seed, id.epoch, id.index});
    // Half are alike, as real batches are, and large enough to be lent.
    const bool usual = random.one_in(2);
    added = usual ? tape().subspan(random.below(largest), 200'000) : pick_content(random, largest / 3);
    attached = pick_content(random, usual ? 5000 : largest / 3);
  }

  std::span<const std::byte> added;
  std::span<const std::byte> attached;
};

// A batch that sticks is only slow. One that crashes a worker throws on those that must last.
enum class Defect { none, throws, sticks, crashes };

inline Defect defect_of(hr::feed::BatchId id) {
  const std::uint64_t lot = random_for({id.seed, id.epoch, id.index, 1}).below(600);
  if (lot < 3) return Defect::throws;
  if (lot == 3) return Defect::sticks;
  return lot == 4 ? Defect::crashes : Defect::none;
}

class Maker {
 public:
  Maker(std::size_t actor, Random& random)
      : actor_{actor}, worker_{once_port_is_free([&] {
          std::size_t route = 0;
          while (routes[route].listener != actor) ++route;
          return hr::feed::AnyWorker{
              make_node(actor, random),
              addresses_of(route),
              {.dataset = "soak", .batches = epoch_length, .pool_bytes = std::size_t{24} << 20}};
        })} {}

  // False when the run is over.
  bool step() {
    worker_.run([this](hr::feed::BatchId id, hr::feed::BatchWriter& out) { make(id, out); }, 100ms);
    throttle_.pay();
    ++board->actor[actor_].progress;
    return board->phase != Phase::over;
  }

  void check_inert() {}

 private:
  void act_on(Defect defect) const {
    if (defect == Defect::none) return;
    if (defect == Defect::sticks) {
      board->count(Fault::batch_sticks);
      return std::this_thread::sleep_for(1500ms);
    }
    if (defect == Defect::crashes && !actors[actor_].lasting) {
      board->actor[actor_].crashing = true;
      for (;;) ::pause();
    }
    board->count(Fault::batch_throws);
    throw std::runtime_error{"a bad batch"};
  }

  void make(hr::feed::BatchId id, hr::feed::BatchWriter& out) const {
    act_on(defect_of(id));
    const BatchContent content{id};
    const std::span<std::byte> added = out.add("added", hr::feed::DType::uint8, {content.added.size()});
    copy_to(added, content.added);
    if (sabotaged(Sabotage::batch_byte) && !added.empty()) added.back() ^= std::byte{1};
    out.attach("attached", hr::feed::DType::uint8, {content.attached.size()}, content.attached);
  }

  std::size_t actor_;
  hr::feed::AnyWorker worker_;
  Throttle throttle_;
};

class Trainer {
 public:
  // One that is restarted goes on from its last batch.
  Trainer(std::size_t actor, Random& random)
      : actor_{actor},
        shared_{board->actor[actor]},
        loader_{make_node(actor, random),
                workers(),
                {.seed = actor,
                 .prefetch = 8,
                 .borrow = actors[actor].lasting || random.one_in(2),
                 .on_error = hr::feed::OnError::skip,
                 .no_worker_timeout = 1h}} {
    if (shared_.taken != 0) loader_.restore(shared_.states[shared_.taken % 2].data());
  }

  // False when the run is over.
  bool step() {
    if (actor_ == lasting_loader) watch_workers();
    if (!epoch_) epoch_ = loader_.epoch(loader_.current_epoch());
    // Two at a time, or the feed would get far less of the credit than the peers do.
    for (int count = throttle_.allows() ? 2 : 0; count > 0 && epoch_->wait(100ms); --count) take();
    std::this_thread::sleep_for(10ms);
    return board->phase != Phase::over;
  }

  void check_inert() {}

 private:
  static std::vector<std::string> workers() {
    std::vector<std::string> all;
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (is_feed(route)) all.push_back(addresses_of(route));
    }
    return all;
  }

  [[nodiscard]] hr::feed::BatchId id_of(std::uint64_t number) const {
    return {actor_, number / epoch_length, number % epoch_length};
  }

  [[nodiscard]] std::uint64_t first_sound_from(std::uint64_t number) const {
    while (defect_of(id_of(number)) == Defect::throws || defect_of(id_of(number)) == Defect::crashes)
      ++number;
    return number;
  }

  static void check(const hr::feed::Batch& batch, const char* what) {
    const BatchContent content{batch.id()};
    check_bytes(batch["added"].slice().bytes(), content.added, what);
    check_bytes(batch["attached"].slice().bytes(), content.attached, what);
  }

  // A worker that is never taken back then shows as a hang.
  void watch_workers() {
    if (Clock::now() - watched_ < 200ms) return;
    watched_ = Clock::now();
    for (const hr::feed::WorkerStats& worker : loader_.stats().workers) {
      for (std::size_t route = 0; route < routes.size(); ++route) {
        if (worker.state == hr::feed::WorkerState::ready && worker.address == addresses_of(route))
          ++board->route[route].progress;
      }
    }
  }

  void take() {
    if (sabotaged(Sabotage::batch_loss)) static_cast<void>(epoch_->next());
    std::optional<hr::feed::Batch> batch = epoch_->next();
    if (!batch) {
      epoch_ = loader_.epoch(loader_.current_epoch() + 1);
      return;
    }
    const std::uint64_t taken = shared_.taken;
    const hr::feed::BatchId id = batch->id();
    const std::uint64_t due = first_sound_from(shared_.next_numbers[taken % 2]);
    if (id != id_of(due)) {
      throw Violation{"lost or doubled batch: number " + std::to_string(id.epoch * epoch_length + id.index) +
                      " came in place of " + std::to_string(due) + "; " + loader_.stats().last_failure};
    }
    check(*batch, "a batch");
    auto& state = shared_.states[(taken + 1) % 2];
    state[loader_.state().copy(state.data(), state.size() - 1)] = '\0';
    shared_.next_numbers[(taken + 1) % 2] = due + 1;
    ++shared_.taken;
    ++shared_.progress;
    ++board->batches;
    board->lent_batches += batch->lent() ? 1 : 0;
    board->batch_bytes += batch->slice().size();
    hold(std::move(*batch));
  }

  // A batch must stay as it was, whatever becomes of the worker that lent it.
  void hold(hr::feed::Batch batch) {
    held_.push_back(std::move(batch));
    if (held_.size() <= 2) return;
    check(held_.front(), "a batch that was held");
    held_.pop_front();
  }

  std::size_t actor_;
  ActorBoard& shared_;
  hr::feed::AnyLoader loader_;
  std::optional<hr::feed::Epoch> epoch_;
  std::deque<hr::feed::Batch> held_;
  Throttle throttle_;
  Clock::time_point watched_;
};

}  // namespace test::soak
