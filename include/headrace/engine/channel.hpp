#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/channel/channel.hpp"
#include "headrace/engine/request.hpp"
#include "headrace/engine/window.hpp"

namespace headrace {

namespace detail {

class EngineChannelImpl;

}  // namespace detail

/// A `Channel` that any threads may use at once, and that the engine's threads progress. Each call means what
/// `Channel`'s does. One thread's posts keep their order. Destroying the channel aborts its requests, which
/// have ended when that returns.
class EngineChannel {
 public:
  /// An empty channel, whose requests fail with `Errc::invalid_handle`.
  EngineChannel() = default;
  EngineChannel(EngineChannel&&) noexcept = default;

  EngineChannel& operator=(EngineChannel&& other) noexcept {
    if (this != &other) {
      destroy();
      impl_ = std::move(other.impl_);
    }
    return *this;
  }

  ~EngineChannel() { destroy(); }

  /// At the end that dialled, this also waits for the connections of the further threads.
  EngineRequest ready();

  EngineRequest send(Tag tag, const detail::Source& source, Priority priority = Priority::bulk);
  EngineRequest recv(detail::TagFilter tag, const detail::Destination& destination);
  /// Channels on different threads may share the pool.
  EngineRequest recv(detail::TagFilter tag, Pool& pool);

  /// Takes a slice or a list of slices. The window is open on every thread when this returns.
  template <std::convertible_to<detail::Source> Data = std::initializer_list<Slice>>
  EngineWindow expose(Data&& data, Access access = Access::read_write, Exposure exposure = Exposure::served) {
    return open_window(std::forward<Data>(data), detail::allowed_access<Data>(access), exposure);
  }

  EngineRequest write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                      Priority priority = Priority::bulk);
  EngineRequest write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                      const Notice& notice, Priority priority = Priority::bulk);
  EngineRequest write(WindowToken window, const PieceList& list, Priority priority = Priority::bulk);
  EngineRequest write(WindowToken window, const PieceList& list, const Notice& notice,
                      Priority priority = Priority::bulk);
  EngineRequest read(WindowToken window, std::uint64_t offset, const detail::Destination& destination,
                     Priority priority = Priority::bulk);
  EngineRequest read(WindowToken window, const PieceList& list, Priority priority = Priority::bulk);

  /// It holds back what any thread posts from now on, but for receives.
  void follow(CUstream_st* stream);

  EngineRequest flush();
  EngineRequest close();

  /// The threads that carry the channel get equal shares of each rate limit.
  void set_flow(const Flow& flow);

  /// A snapshot of the whole channel. It waits for an answer from each of the engine's threads.
  [[nodiscard]] ChannelStats stats() const;

  /// The share of each of the engine's threads, in their order. One that carries none of it has no rails.
  [[nodiscard]] std::vector<ChannelStats> stats_by_thread() const;

 private:
  friend detail::Internals;

  explicit EngineChannel(std::shared_ptr<detail::EngineChannelImpl> impl) noexcept : impl_{std::move(impl)} {}

  EngineWindow open_window(const detail::Source& memory, Access access, Exposure exposure);
  void destroy() noexcept;

  std::shared_ptr<detail::EngineChannelImpl> impl_;
};

namespace detail {

/// Does as `EngineChannel::follow`, where a default stream is that of `owner` unless that is null.
void follow(EngineChannel& channel, CUstream_st* stream, Device* owner);

}  // namespace detail
}  // namespace headrace
