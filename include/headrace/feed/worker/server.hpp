#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/feed/progress/thread.hpp"
#include "headrace/feed/protocol/connection.hpp"
#include "headrace/feed/types/options.hpp"
#include "headrace/feed/worker/job_queue.hpp"

namespace headrace::detail::feed {

/// A worker's progress thread: it takes trainers' requests to the shop, and sends or lends what is made.
class Server {
 public:
  Server(AnyNode& node, Listener listener, JobQueue& shop, const headrace::feed::WorkerOptions& options)
      : node_{node},
        listener_{std::move(listener)},
        shop_{shop},
        dataset_{options.dataset},
        batches_{options.batches} {}

  /// Until the shop is stopped.
  void run() {
    for (;; node_.poll(RunningClock::longest_sleep)) {
      clock_.advance();
      admit();
      for (auto& [number, trainer] : trainers_) tend(number, trainer);
      std::erase_if(trainers_, [&](const auto& entry) {
        return !entry.second.line.fault().empty() && dismiss(entry.first);
      });
      if (shortage_ != 0) make_room();
      JobQueue::News news = shop_.take_news();
      if (news.stopped) return;
      shortage_ = news.shortage;
      if (std::exchange(threads_, news.threads) != threads_) {
        for (auto& [number, trainer] : trainers_) say_status(trainer);
      }
      for (std::unique_ptr<PendingBatch>& draft : news.made) offer(std::move(draft));
    }
  }

 private:
  /// A loader asks for no more than its prefetch, but may borrow many more.
  static constexpr std::size_t max_requests = 65536;
  /// How long a trainer may keep memory that others wait for.
  static constexpr Duration patience = std::chrono::seconds{1};

  struct Order {
    /// Null until it is made.
    std::unique_ptr<PendingBatch> draft;
    /// From then on its memory may go to a rival.
    Instant expiry;
    Request send;
  };

  struct Trainer {
    explicit Trainer(Channel channel) : line{std::move(channel), 0} {}

    std::map<std::uint64_t, Order> orders;
    /// The orders that have a `send`, which are few among many.
    std::vector<std::uint64_t> sending;
    Instant heard;
    /// Last, so that its channel ends the sends before their memory goes.
    FeedConnection line;
  };

  static bool is_lent(const Order& order) noexcept { return order.draft && !order.draft->reusable; }

  void admit() {
    while (std::optional<Channel> channel = accept_pending(listener_)) {
      Trainer& trainer = trainers_.try_emplace(++last_trainer_, std::move(*channel)).first->second;
      trainer.heard = clock_.now();
      say_status(trainer);
    }
    const ListenerStats& callers = stats_of(listener_);
    const std::uint64_t count = callers.accepted + callers.refused;
    if (std::exchange(callers_, count) != count) shop_.post_callers(callers);
  }

  bool dismiss(std::uint64_t trainer) {
    shop_.remove(trainer);
    return true;
  }

  void say_status(Trainer& trainer) {
    trainer.line.say({Say::status, protocol, identity_, batches_, threads_, 0}, text_bytes(dataset_));
  }

  void tend(std::uint64_t number, Trainer& trainer) {
    trainer.line.hear_all([&](const Message& message, ConstBytes /*tail*/) {
      trainer.heard = clock_.now();
      return hear(number, trainer, message);
    });
    std::erase_if(trainer.sending, [&](std::uint64_t request) {
      Request& send = trainer.orders.at(request).send;
      if (!is_done(send)) return false;
      if (const std::error_code error = send.cancel().error) trainer.line.fail(error);
      trainer.orders.erase(request);
      return true;
    });
  }

  bool hear(std::uint64_t number, Trainer& trainer, const Message& message) {
    const auto found = trainer.orders.find(message.request);
    Order* const order = found != trainer.orders.end() ? &found->second : nullptr;
    if (message.kind != Say::ping && order != nullptr && order->send) return false;
    switch (message.kind) {
      case Say::ping:
        if (!trainer.line.congested()) say_status(trainer);
        return true;
      case Say::ask:
        if (order != nullptr || message.request == control_tag.value || message.c >= batches_ ||
            trainer.orders.size() >= max_requests)
          return false;
        trainer.orders[message.request];
        shop_.add({number,
                   message.request,
                   {message.a, message.b, message.c},
                   message.d % 2 != 0 && shares_memory(trainer.line.channel()),
                   0,
                   message.d / 2});
        return true;
      case Say::fetch:
        if (order == nullptr) {
          trainer.line.say({Say::evicted, message.request});
          return true;
        }
        if (!order->draft) return false;
        order->draft->reusable = true;
        order->send = trainer.line.channel().send(Tag{message.request}, order->draft->payload());
        trainer.sending.push_back(message.request);
        return true;
      case Say::drop:
        if (order == nullptr) return true;
        order->draft ? static_cast<void>(order->draft->reusable = true)
                     : shop_.remove(number, message.request);
        trainer.orders.erase(found);
        return true;
      case Say::defer:
        // Ranks move in step, so its trainer may be waiting for a rival. What is cheap is soon given up.
        if (order != nullptr && order->draft)
          order->expiry = std::min(order->expiry, clock_.now() + 4 * order->draft->make_time);
        return true;
      default: return false;
    }
  }

  void offer(std::unique_ptr<PendingBatch> draft) {
    const Job job = draft->job;
    const auto found = trainers_.find(job.trainer);
    if (found == trainers_.end()) return;
    Trainer& trainer = found->second;
    const auto order = trainer.orders.find(job.request);
    if (order == trainer.orders.end() || order->second.draft) return;
    if (draft->error) {
      trainer.orders.erase(order);
      return trainer.line.say({Say::failed, job.request},
                              text_bytes(std::string_view{*draft->error}.substr(0, max_error_text)));
    }
    // A loan lasts as long as the trainer likes, so half of the memory is kept for batches that are sent.
    Block* const slot = draft->lendable();
    const bool lent = slot != nullptr && lent_bytes() + slot->bytes.size() <= shop_.pool_bytes() / 2 &&
                      export_region(trainer.line.channel(), *slot->region);
    draft->reusable = !lent;
    trainer.line.say({Say::ready, job.request, draft->size(),
                      static_cast<std::uint64_t>(draft->make_time.count()), lent ? slot->region->id() : 0, 0},
                     draft->header());
    order->second.draft = std::move(draft);
    order->second.expiry = clock_.now() + patience;
  }

  [[nodiscard]] std::size_t lent_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const auto& [number, trainer] : trainers_) {
      for (const auto& [request, order] : trainer.orders)
        bytes += is_lent(order) ? order.draft->lendable()->bytes.size() : 0;
    }
    return bytes;
  }

  /// A job waits for memory, and no trainer that has stopped may hold it up. A batch can always be made
  /// again, and a loan that is given up stays valid for its borrower.
  void make_room() {
    const Instant now = clock_.now();
    if (now < next_clearing_) return;
    next_clearing_ = now + RunningClock::longest_sleep;
    std::erase_if(trainers_, [&](const auto& entry) {
      return now - entry.second.heard > 3 * patience && !entry.second.sending.empty() && dismiss(entry.first);
    });
    const bool loans_in_the_way = lent_bytes() + shortage_ > shop_.pool_bytes();
    for (auto& [number, trainer] : trainers_) {
      // One that is silent gets no fresh patience with each batch of its queue.
      std::erase_if(trainer.orders, [&, heard = trainer.heard](const auto& entry) {
        const Order& order = entry.second;
        if (!order.draft || order.send) return false;
        return is_lent(order)
                   ? loans_in_the_way
                   : now > std::min(order.expiry, heard + patience) && shop_.has_rival(order.draft->job);
      });
    }
  }

  AnyNode& node_;
  Listener listener_;
  std::uint64_t callers_ = 0;
  JobQueue& shop_;
  const std::string dataset_;
  const std::uint64_t batches_;
  const std::uint64_t identity_ = make_secret()[0];
  std::size_t threads_ = 0;
  std::size_t shortage_ = 0;
  RunningClock clock_;
  Instant next_clearing_;
  std::uint64_t last_trainer_ = 0;
  std::map<std::uint64_t, Trainer> trainers_;
};

}  // namespace headrace::detail::feed
