#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "codec.hpp"
#include "gil.hpp"
#include "headrace/feed/any_loader.hpp"
#include "stats.hpp"

namespace binding {

namespace feed = headrace::feed;

/// A loader whose epochs are all open. Any thread may make its calls, with the GIL.
class RequestLoader {
 public:
  explicit RequestLoader(feed::AnyLoader loader) : parts_{std::make_shared<Parts>(std::move(loader))} {}

  /// Once closed, it does nothing. A daemon thread calls it, and one that raised an error as Python exited
  /// would crash.
  void add_worker(const std::string& address, std::optional<std::uint32_t> place) const {
    if (!parts_) return;
    if (place) return parts()->loader.add_worker(address, *place);
    parts()->loader.add_worker(address);
  }

  void remove_worker(const std::string& address) const { parts()->loader.remove_worker(address); }

  [[nodiscard]] py::dict stats() const { return to_python(parts()->loader.stats()); }

  void open_epoch(std::uint64_t number) const {
    const Turn turn{parts()};
    turn.parts->epoch = turn.parts->loader.open_epoch(number);
  }

  [[nodiscard]] std::uint64_t request(std::string_view arguments, std::optional<std::uint32_t> place) const {
    return Turn{parts()}.epoch().request(std::as_bytes(std::span{arguments}), place);
  }

  [[nodiscard]] std::size_t requests_wanted() const { return Turn{parts()}.epoch().requests_wanted(); }

  /// It consumes nothing, so a signal handler that raises as it returns loses no batch.
  [[nodiscard]] bool wait(double seconds) const {
    const Turn turn{parts()};
    const WithoutGil released;
    return turn.epoch().wait(std::chrono::duration<double>{seconds});
  }

  /// Gives the request's index and its batch, once `wait` has given true.
  [[nodiscard]] std::pair<std::uint64_t, Incoming> take() const {
    feed::Batch batch = Turn{parts()}.epoch().next().value();
    const std::uint64_t index = batch.id().index;
    return {index, Incoming{std::move(batch)}};
  }

  /// The loader goes with the last call that is using it.
  void close() noexcept { parts_.reset(); }

 private:
  struct Parts {
    explicit Parts(feed::AnyLoader given) : loader{std::move(given)} {}

    feed::AnyLoader loader;
    /// This guards the epoch, which is for one thread at a time.
    std::mutex mutex;
    std::optional<feed::Epoch> epoch;
  };

  /// Has the epoch to itself while it lives.
  struct Turn {
    explicit Turn(std::shared_ptr<Parts> shared)
        : parts{std::move(shared)}, lock{parts->mutex, std::try_to_lock} {
      if (!lock) throw py::value_error{"another thread is reading from this DataLoader's iterator"};
    }

    [[nodiscard]] feed::Epoch& epoch() const {
      if (!parts->epoch) throw headrace::Error{headrace::Errc::invalid_handle, "no epoch is open"};
      return *parts->epoch;
    }

    std::shared_ptr<Parts> parts;
    std::unique_lock<std::mutex> lock;
  };

  [[nodiscard]] std::shared_ptr<Parts> parts() const {
    if (!parts_) throw headrace::Error{headrace::Errc::invalid_handle, "the loader is closed"};
    return parts_;
  }

  std::shared_ptr<Parts> parts_;
};

}  // namespace binding
