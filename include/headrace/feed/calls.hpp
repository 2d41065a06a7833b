#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/linkage.hpp"
#include "headrace/feed/any_loader.hpp"
#include "headrace/feed/any_worker.hpp"
#include "headrace/feed/loader/consumer.hpp"
#include "headrace/feed/worker/worker_impl.hpp"

// These calls join the feed's public handles to its insides. With HEADRACE_SEPARATE_COMPILATION only the
// library's own file reads them. No public constructor is among them, because Clang emits only one of an
// inline constructor's two symbols.
namespace headrace::detail::feed {

inline Instant deadline_after(Timeout timeout) noexcept {
  return after(std::chrono::steady_clock::now(), timeout.duration());
}

inline headrace::feed::LoaderOptions checked(headrace::feed::LoaderOptions options) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw Error{Errc::bad_option, std::string{"LoaderOptions::"} + rule};
  };
  constexpr std::chrono::seconds zero{0};
  require(options.rank < options.world_size, "rank must be below world_size");
  require(options.prefetch <= max_prefetch, "prefetch must be at most 4096");
  require(!options.pool || options.pool->capacity() != 0, "pool is empty or moved from");
  require(!options.pool || options.pool_bytes == 0, "pool and pool_bytes cannot both be given");
  require(options.worker_timeout >= std::chrono::milliseconds{50}, "worker_timeout must be at least 50 ms");
  require(options.no_worker_timeout >= zero, "no_worker_timeout must not be negative");
  require(options.hold_timeout >= zero, "hold_timeout must not be negative");
  require(options.batch_timeout >= zero, "batch_timeout must not be negative");
  require(!options.pad || !options.uneven, "pad and uneven cannot both be set");
  return options;
}

inline headrace::feed::WorkerOptions checked(headrace::feed::WorkerOptions options) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw Error{Errc::bad_option, std::string{"WorkerOptions::"} + rule};
  };
  require(options.batches > 0, "batches must be at least 1");
  require(options.dataset.size() <= max_dataset_name, "dataset must be at most 1024 bytes long");
  require(options.pool_bytes >= 4096, "pool_bytes must be at least 4 KiB");
  require(options.sibling_ports.size() <= max_siblings, "sibling_ports must list at most 256 ports");
  require(std::ranges::count(options.sibling_ports, 0) == 0, "sibling_ports must not list port 0");
  return options;
}

}  // namespace headrace::detail::feed

namespace headrace::feed {

HEADRACE_CALL Epoch::Epoch(detail::feed::Consumer& consumer, std::uint64_t number)
    : consumer_{consumer.handle()}, number_{number}, opening_{consumer.opening()} {}

HEADRACE_CALL std::optional<Batch> Epoch::next() {
  detail::BlockRef result = consumer().take();
  if (!result) return std::nullopt;
  return detail::Internals::make<Batch>(std::move(result));
}

HEADRACE_CALL bool Epoch::wait(Timeout timeout) {
  return consumer().await(detail::feed::deadline_after(timeout));
}

HEADRACE_CALL std::uint64_t Epoch::request(std::span<const std::byte> arguments,
                                           std::optional<std::uint32_t> place) {
  return consumer().request(arguments, place);
}

HEADRACE_CALL std::size_t Epoch::requests_wanted() const { return consumer().requests_wanted(); }

HEADRACE_CALL bool Epoch::is_over() const { return consumer().is_over(); }

HEADRACE_CALL detail::feed::Consumer& Epoch::consumer() const {
  if (fork_detector_.forked()) throw Error{Errc::forked};
  detail::feed::Consumer* const consumer = consumer_.lock().get();
  if (consumer == nullptr) throw Error{Errc::invalid_handle, "the epoch's loader has been destroyed"};
  if (consumer->epoch() == number_ && consumer->opening() == opening_) return *consumer;
  if (consumer->epoch() == number_)
    throw Error{Errc::invalid_handle,
                "the loader has started another epoch numbered " + std::to_string(number_)};
  throw Error{Errc::invalid_handle, "the loader has moved from epoch " + std::to_string(number_) +
                                        " to epoch " + std::to_string(consumer->epoch())};
}

HEADRACE_CALL AnyLoader::Impl AnyLoader::start(AnyNode node, const std::vector<std::string>& workers,
                                               LoaderOptions options) {
  return Impl{std::make_unique<detail::feed::Consumer>(std::move(node), workers,
                                                       detail::feed::checked(std::move(options)))};
}

HEADRACE_CALL Epoch AnyLoader::epoch(std::uint64_t number) & {
  impl_->start_epoch(number);
  return detail::Internals::make<Epoch>(*impl_, number);
}

HEADRACE_CALL Epoch AnyLoader::open_epoch(std::uint64_t number) & {
  impl_->open_epoch(number);
  return detail::Internals::make<Epoch>(*impl_, number);
}

HEADRACE_CALL Epoch AnyLoader::restart_epoch(std::uint64_t number) & {
  impl_->rewind(number);
  return epoch(number);
}

HEADRACE_CALL std::uint64_t AnyLoader::current_epoch() const { return impl_->epoch(); }

HEADRACE_CALL std::optional<std::uint64_t> AnyLoader::try_steps(Timeout timeout) {
  return impl_->steps(detail::feed::deadline_after(timeout));
}

HEADRACE_CALL std::string AnyLoader::state() const { return impl_->save(); }

HEADRACE_CALL void AnyLoader::restore(std::string_view state) { impl_->restore(state); }

HEADRACE_CALL void AnyLoader::restore_all(const std::vector<std::string>& states) {
  impl_->restore_all(states);
}

HEADRACE_CALL void AnyLoader::add_worker(std::string_view address) {
  impl_->thread().add_worker(detail::feed::worker_name(address), std::nullopt);
}

HEADRACE_CALL void AnyLoader::add_worker(std::string_view address, std::uint32_t place) {
  impl_->thread().add_worker(detail::feed::worker_name(address), place);
}

HEADRACE_CALL bool AnyLoader::remove_worker(std::string_view address) {
  return impl_->thread().remove_worker(detail::feed::worker_name(address));
}

HEADRACE_CALL LoaderStats AnyLoader::stats() const { return impl_->stats(); }

HEADRACE_CALL AnyWorker::Impl AnyWorker::start(AnyNode node, std::string_view addresses,
                                               const WorkerOptions& options) {
  return Impl{
      std::make_unique<detail::feed::WorkerImpl>(std::move(node), addresses, detail::feed::checked(options))};
}

HEADRACE_CALL std::string AnyWorker::address() const { return impl_->address(); }

HEADRACE_CALL ListenerStats AnyWorker::listener_stats() const { return impl_->listener_stats(); }

HEADRACE_CALL bool AnyWorker::run_callback(MakeFunction make, void* context, Timeout timeout) {
  const auto fill = [&](detail::feed::PendingBatch& batch) {
    const detail::ConstBytes arguments = batch.job.arguments ? *batch.job.arguments : detail::ConstBytes{};
    auto writer = detail::Internals::make<BatchWriter>(batch, arguments);
    make(context, batch.job.id, writer);
  };
  return impl_->run(fill, detail::feed::deadline_after(timeout));
}

HEADRACE_CALL void AnyWorker::drain(Timeout limit) noexcept {
  if (detail::feed::WorkerImpl* const impl = impl_.get()) impl->drain(limit.duration());
}

HEADRACE_CALL void AnyWorker::stop() noexcept {
  if (detail::feed::WorkerImpl* const impl = impl_.get()) impl->stop();
}

}  // namespace headrace::feed
