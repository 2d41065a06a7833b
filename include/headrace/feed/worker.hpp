#pragma once

#include <cxxabi.h>

#include <chrono>
#include <concepts>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "headrace/feed/batch_writer.hpp"
#include "headrace/feed/worker/server.hpp"

namespace headrace::feed {

/// A worker on any node: what every `Worker<Node>` is. It owns a progress thread, so batches move while its
/// callback computes. Any threads may make its calls at once. All but `stop` throw `Errc::invalid_handle`
/// once it is moved from, and `Errc::forked` in a forked child.
class AnyWorker {
 public:
  /// Listens at once, as `listen` does, and throws as that does or for a bad option. `options.node` is not
  /// used.
  AnyWorker(AnyNode node, std::string_view addresses, const WorkerOptions& options)
      : impl_{std::make_unique<Parts>(std::move(node), addresses, checked(options))} {}

  /// The bound addresses with their real ports.
  [[nodiscard]] std::string address() const { return impl_->address; }

  /// Who has called, and why the last was refused, as for a wrong key.
  [[nodiscard]] ListenerStats listener_stats() const { return impl_->shop.callers(); }

  /// Makes batches on this thread, with `make(BatchId, BatchWriter&)`, until `stop`. Call it from several
  /// threads to make several at once. What `make` throws goes to the trainer. With a timeout it returns
  /// between batches, and gives true unless the worker was stopped. Throws if the progress thread has failed.
  template <std::invocable<BatchId, BatchWriter&> Make>
  bool run(Make&& make, Timeout timeout = forever) {
    detail::feed::Shop& shop = impl_->shop;
    const detail::Instant deadline = detail::after(std::chrono::steady_clock::now(), timeout.duration());
    shop.enter();
    const std::unique_ptr<detail::feed::Shop, void (*)(detail::feed::Shop*)> inside{
        &shop, [](auto* left) { left->leave(); }};
    while (std::unique_ptr<detail::feed::Draft> draft = shop.next(deadline)) {
      try {
        fill(*draft, make);
      } catch (...) {
        shop.put_back(std::move(draft));
        throw;
      }
      shop.finish(std::move(draft));
      if (std::chrono::steady_clock::now() >= deadline) break;
    }
    return !shop.stopped();
  }

  /// Drops the trainers, who turn to other workers, and ends each `run` after its present batch. The
  /// destructor does this too, and waits for those calls to return.
  void stop() noexcept {
    if (Parts* const parts = impl_.get()) parts->shop.stop();
  }

 private:
  struct Parts {
    Parts(AnyNode given, std::string_view addresses, const WorkerOptions& options)
        : node{std::move(given)}, shop{node, options.pool_bytes, detail::maps_buffers(node)} {
      Listener listener = node.listen(addresses);
      address = listener.address();
      auto server = std::make_unique<detail::feed::Server>(node, std::move(listener), shop, options);
      thread =
          detail::feed::without_signals([&] { return std::thread{&Parts::serve, this, std::move(server)}; });
    }

    Parts(const Parts&) = delete;
    Parts& operator=(const Parts&) = delete;

    ~Parts() {
      shop.stop();
      thread.join();
      shop.await_makers();
    }

    void serve(std::unique_ptr<detail::feed::Server> server) noexcept {
      try {
        server->run();
      } catch (...) {
        shop.stop(std::current_exception());
      }
    }

    AnyNode node;
    detail::feed::Shop shop;
    std::string address;
    std::thread thread;
  };

  static WorkerOptions checked(WorkerOptions options) {
    const auto require = [](bool holds, const char* rule) {
      if (!holds) throw Error{Errc::bad_option, std::string{"WorkerOptions::"} + rule};
    };
    require(options.batches > 0, "batches must be at least 1");
    require(options.dataset.size() <= detail::feed::max_dataset_name,
            "dataset must be at most 1024 bytes long");
    require(options.pool_bytes >= 4096, "pool_bytes must be at least 4 KiB");
    return options;
  }

  template <class Make>
  static void fill(detail::feed::Draft& draft, Make& make) {
    const detail::Instant start = std::chrono::steady_clock::now();
    try {
      auto writer = detail::Internals::make<BatchWriter>(draft);
      make(BatchId{draft.job.id}, writer);
    } catch (const std::exception& error) {
      draft.error = error.what();
    } catch (const abi::__forced_unwind&) {
      throw;  // the thread is being cancelled
    } catch (...) {
      draft.error = "an exception that is not a std::exception";
    }
    draft.make_time = std::chrono::steady_clock::now() - start;
  }

  detail::feed::Threaded<Parts> impl_;
};

/// Makes batches for any number of trainers, and keeps no state of theirs.
template <std::derived_from<AnyNode> Node>
class Worker : public AnyWorker {
 public:
  /// Makes its node from `options.node`, and throws as the node and `AnyWorker` do.
  Worker(std::string_view addresses, const WorkerOptions& options)
      : AnyWorker{Node{detail::feed::for_progress_thread(options.node)}, addresses, options} {}
};

}  // namespace headrace::feed
