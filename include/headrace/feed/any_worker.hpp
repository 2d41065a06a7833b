#pragma once

#include <chrono>
#include <concepts>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/node.hpp"
#include "headrace/feed/batch_writer.hpp"
#include "headrace/feed/progress/fork_safe_ptr.hpp"
#include "headrace/feed/types/batch_id.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {
class WorkerImpl;
}

// The calls that are only declared here are defined in feed/calls.hpp.
namespace headrace::feed {

/// This is a worker on any node, and the base of every `Worker<Node>`. It owns a progress thread, so batches
/// move while its callback computes. Any threads may make its calls at once. All but `drain` and `stop` throw
/// `Errc::invalid_handle` once it is moved from, and `Errc::forked` in a forked child.
class AnyWorker {
 public:
  /// Listens at once, as `listen` does, and throws as that does or for a bad option. `options.node` is not
  /// used.
  AnyWorker(AnyNode node, std::string_view addresses, const WorkerOptions& options)
      : impl_{start(std::move(node), addresses, options)} {}

  /// Gives the bound addresses with their real ports.
  [[nodiscard]] std::string address() const;

  /// Says who has called, and why the last was refused, as for a wrong key.
  [[nodiscard]] ListenerStats listener_stats() const;

  /// Makes batches on this thread, with `make(BatchId, BatchWriter&)`, until `stop`. Call it from several
  /// threads to make several at once. What `make` throws goes to the trainer. With a timeout it returns
  /// between batches, and gives true unless the worker was stopped. Throws if the progress thread has failed.
  template <std::invocable<BatchId, BatchWriter&> Make>
  bool run(Make&& make, Timeout timeout = forever) {
    // `make` may be a function, whose address does not fit a `void*`.
    auto call = [&make](BatchId id, BatchWriter& writer) { make(BatchId{id}, writer); };
    const MakeFunction invoke = [](void* context, BatchId id, BatchWriter& writer) {
      (*static_cast<decltype(call)*>(context))(id, writer);
    };
    return run_callback(invoke, &call, timeout);
  }

  /// Stops listening and takes no new work, but makes and delivers what it has been asked for. Then it does
  /// as `stop` does, at the latest after `limit`. It returns at once, and only its first call counts.
  void drain(Timeout limit = std::chrono::seconds{20}) noexcept;

  /// Drops the trainers, who turn to other workers, and ends each `run` after its present batch. The
  /// destructor does this too, and waits for those calls to return.
  void stop() noexcept;

 private:
  using Impl = detail::feed::ForkSafePtr<detail::feed::WorkerImpl>;
  using MakeFunction = void (*)(void* context, BatchId id, BatchWriter& writer);

  static Impl start(AnyNode node, std::string_view addresses, const WorkerOptions& options);
  bool run_callback(MakeFunction make, void* context, Timeout timeout);

  Impl impl_;
};

}  // namespace headrace::feed
