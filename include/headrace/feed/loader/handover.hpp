#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <boost/lockfree/queue.hpp>
#include <boost/lockfree/spsc_queue.hpp>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "headrace/feed/batch_id.hpp"
#include "headrace/feed/format/header.hpp"
#include "headrace/headrace.hpp"

namespace headrace::detail::feed {

inline constexpr std::size_t max_prefetch = 4096;

class Handover;

/// What the progress thread gives the trainer for one step: a batch, an error, or word that it was skipped.
/// As a block it is shared by the batch and by all that is made from its tensors.
struct Parcel : Block {
  Parcel() = default;
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;
  ~Parcel() { fence.reset(); }

  /// Of the plan that asked for it.
  std::uint64_t generation = 0;
  std::uint64_t step = 0;
  headrace::feed::BatchId id;
  std::exception_ptr error;
  bool skipped = false;
  Header header;
  /// A lease, or a view of the worker's memory.
  BlockRef memory;
  /// The request whose memory is borrowed, or zero; and the connection that it was made on.
  std::uint64_t loan = 0;
  std::uint64_t connection = 0;
  /// Set while the trainer has it.
  std::shared_ptr<Handover> home;
};

/// The two lock-free queues between a loader's progress thread and its trainer: parcels out, and used ones
/// back. It lives until the last batch does.
class Handover : public std::enable_shared_from_this<Handover> {
 public:
  explicit Handover(AnyNode& node) : node_{&node} {
    if (!arrival_) throw system_failure("cannot create a loader's descriptor");
  }

  // The progress thread's side.

  /// Parcels that the trainer has yet to take. It stays far enough under the queue's capacity.
  [[nodiscard]] std::size_t depth() const noexcept { return static_cast<std::size_t>(given_ - taken_); }
  [[nodiscard]] std::uint64_t given() const noexcept { return given_; }
  /// The trainer waits for a parcel, or found none when it last looked.
  [[nodiscard]] bool starving() const noexcept { return hungry_ && depth() == 0; }
  /// It waits now, or has since the last call.
  [[nodiscard]] bool insists() noexcept { return asked_.exchange(false) || waiting_since_.load() != never; }

  void give(std::unique_ptr<Parcel> parcel) noexcept {
    ++given_;
    ready_.push(parcel.release());
    ::eventfd_write(arrival_.get(), 1);
  }

  template <class Take>
  void take_back(Take take) {
    used_.consume_all([&](Parcel* parcel) { take(std::unique_ptr<Parcel>{parcel}); });
  }

  /// Both the thread and the trainer have stopped. From now on used parcels destroy themselves.
  void close() noexcept {
    ready_.consume_all([](Parcel* parcel) { delete parcel; });
    {
      const std::lock_guard lock{wake_mutex_};
      node_ = nullptr;
    }
    destroy_used();
  }

  // The trainer's side.

  /// The next parcel, left in the queue, or null.
  [[nodiscard]] const Parcel* front() noexcept {
    return ready_.read_available() != 0 ? ready_.front() : nullptr;
  }

  /// The same, but null only on timeout.
  const Parcel* await(Instant deadline) {
    if (front() == nullptr) sleep(deadline);
    const Parcel* const parcel = front();
    if (parcel != nullptr) stop_waiting();
    return parcel;
  }

  void stop_waiting() noexcept { hungry_ = false; }

  /// The parcel at the front.
  BlockRef take() {
    Parcel& parcel = *ready_.front();
    ready_.pop();
    parcel.home = shared_from_this();
    parcel.dispose = &give_back;
    ++taken_;
    wake();
    return BlockRef{&parcel};
  }

  // Any thread.

  /// All the time that the trainer has waited. It may dip for a moment as a wait ends.
  [[nodiscard]] Duration stalled(Instant now) const noexcept {
    const Duration before{stalled_.load()};
    return before + (now - std::min(now, waiting_since_.load()));
  }

  /// False once closed.
  bool wake() noexcept {
    const std::lock_guard lock{wake_mutex_};
    if (node_ != nullptr) node_->wake();
    return node_ != nullptr;
  }

 private:
  void sleep(Instant deadline) noexcept {
    const Instant start = std::chrono::steady_clock::now();
    waiting_since_ = start;
    asked_ = true;
    if (!hungry_.exchange(true)) wake();
    Instant now = start;
    for (; front() == nullptr && now < deadline; now = std::chrono::steady_clock::now()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(
          std::min<Duration>(deadline - now, std::chrono::hours{1}));
      pollfd arrival{arrival_.get(), POLLIN, 0};
      eventfd_t count = 0;
      if (::poll(&arrival, 1, static_cast<int>(left.count())) > 0) ::eventfd_read(arrival_.get(), &count);
    }
    waiting_since_ = never;
    stalled_ += (now - start).count();
  }

  static void give_back(Block& block) noexcept {
    auto& parcel = static_cast<Parcel&>(block);
    if (parcel.home->fork_detector_.forked()) return;
    // Taken out first: once pushed, the parcel belongs to the progress thread again.
    const std::shared_ptr<Handover> home = std::move(parcel.home);
    home->used_.push(&parcel);
    if (!home->wake()) home->destroy_used();
  }

  void destroy_used() noexcept {
    used_.consume_all([](Parcel* parcel) { delete parcel; });
  }

  boost::lockfree::spsc_queue<Parcel*> ready_{2 * max_prefetch};
  boost::lockfree::queue<Parcel*> used_{64};
  std::atomic<std::uint64_t> given_{0};
  std::atomic<std::uint64_t> taken_{0};
  std::atomic<bool> hungry_{false};
  std::atomic<bool> asked_{false};
  std::atomic<Instant> waiting_since_{never};
  std::atomic<Duration::rep> stalled_{0};
  Fd arrival_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  ForkDetector fork_detector_;
  /// Keeps the node in being while it is woken.
  std::mutex wake_mutex_;
  AnyNode* node_;
};

}  // namespace headrace::detail::feed
