#pragma once

#include <cxxabi.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/extension.hpp"
#include "headrace/feed/progress/thread_labels.hpp"
#include "headrace/feed/worker/job_queue.hpp"
#include "headrace/feed/worker/server.hpp"
#include "headrace/memory/heap_failure.hpp"
#include "headrace/thread/thread.hpp"

namespace headrace::detail::feed {

/// Owns a worker's node, its progress thread, and the queue between that thread and the user's threads, which
/// make the batches. Any thread may use it.
class WorkerImpl {
 public:
  WorkerImpl(AnyNode node, std::string_view addresses, const headrace::feed::WorkerOptions& options)
      : node_{std::move(node)},
        tracer_{tracer_of(node_)},
        jobs_{node_, options.pool_bytes, maps_buffers(node_)} {
    Listener listener = node_.listen(addresses);
    address_ = listener.address();
    auto server = std::make_unique<Server>(node_, std::move(listener), jobs_, drain_limit_, options);
    thread_.start([this, owned = std::move(server)]() mutable { serve(std::move(owned)); });
  }

  WorkerImpl(const WorkerImpl&) = delete;
  WorkerImpl& operator=(const WorkerImpl&) = delete;

  ~WorkerImpl() {
    jobs_.stop();
    thread_.join();
    jobs_.await_makers();
  }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] ListenerStats listener_stats() { return jobs_.listener_stats(); }
  void stop() noexcept { jobs_.stop(); }

  void drain(Duration limit) noexcept {
    Duration unset = Server::no_drain;
    if (drain_limit_.compare_exchange_strong(unset, std::max(limit, Duration{}))) node_.wake();
  }

  /// Calls `make(PendingBatch&)` for each job until the deadline. Gives false if the worker was stopped.
  template <class Make>
  bool run(Make make, Instant deadline) {
    jobs_.add_maker();
    const std::unique_ptr<JobQueue, void (*)(JobQueue*)> membership{
        &jobs_, [](JobQueue* jobs) { jobs->remove_maker(); }};
    if (tracer_) maker_labels_.label_once(*tracer_, "worker make " + address_);
    while (std::unique_ptr<PendingBatch> batch = jobs_.next(deadline)) {
      try {
        fill(*batch, make);
      } catch (...) {
        jobs_.requeue(std::move(batch));
        throw;
      }
      jobs_.finish(std::move(batch));
      if (std::chrono::steady_clock::now() >= deadline) break;
    }
    return !jobs_.stopped();
  }

 private:
  void serve(std::unique_ptr<Server> server) noexcept {
    try {
      server->run();
    } catch (...) {
      jobs_.stop(current_failure());
    }
  }

  template <class Make>
  void fill(PendingBatch& batch, Make& make) {
    const Job& job = batch.job;
    if (tracer_)
      tracer_->begin("make", {{"trainer", job.trainer}, {"epoch", job.id.epoch}, {"index", job.id.index}});
    const Instant start = std::chrono::steady_clock::now();
    try {
      make(batch);
    } catch (const std::exception& error) {
      batch.error = error.what();
    } catch (const abi::__forced_unwind&) {
      if (tracer_) tracer_->end("make", {{"error", "the thread was cancelled"}});
      throw;
    } catch (...) {
      batch.error = "an exception that is not a std::exception";
    }
    batch.make_time = std::chrono::steady_clock::now() - start;
    if (!tracer_) return;
    if (batch.error) return tracer_->end("make", {{"error", *batch.error}});
    tracer_->end("make", {{"bytes", batch.size()}});
  }

  AnyNode node_;
  const std::shared_ptr<Tracer> tracer_;
  ThreadLabels maker_labels_;
  JobQueue jobs_;
  std::atomic<Duration> drain_limit_{Server::no_drain};
  std::string address_;
  Thread thread_;
};

}  // namespace headrace::detail::feed
