#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/node.hpp"
#include "headrace/engine/listener.hpp"
#include "headrace/engine/options.hpp"

namespace headrace {

namespace detail {

class EngineImpl;

}  // namespace detail

/// An engine of any transports: what every `Engine<...>` is. It owns progress threads, each with a node of
/// its own, and any threads may make its calls at once. Destroying it aborts its channels and joins its
/// threads. On an empty or moved-from engine, the calls throw `Errc::invalid_handle`.
class AnyEngine {
 public:
  /// Makes a thread's node from the options that it is given. It is called on each thread in turn, before the
  /// constructor returns.
  using NodeMaker = std::function<AnyNode(const Options&)>;

  AnyEngine() = default;

  /// Throws if an option is invalid or a thread cannot be started, and what `make_node` throws.
  explicit AnyEngine(const NodeMaker& make_node, const Options& options = {},
                     const EngineOptions& engine_options = {})
      : impl_{start(make_node, options, engine_options)} {}

  AnyEngine(AnyEngine&&) noexcept = default;

  /// Destroys the engine that is replaced.
  AnyEngine& operator=(AnyEngine&& other) noexcept {
    if (this != &other) {
      shut_down();
      impl_ = std::move(other.impl_);
    }
    return *this;
  }

  ~AnyEngine() { shut_down(); }

  // Each of these means what `AnyNode`'s does. A host name is looked up on the caller's thread.

  [[nodiscard]] EngineListener listen(std::string_view addresses);
  [[nodiscard]] EngineChannel connect(std::string_view addresses);
  [[nodiscard]] Buffer allocate(std::size_t size, Memory memory = Memory::host);
  [[nodiscard]] Buffer adopt(std::span<std::byte> bytes, Memory memory = Memory::host);
  [[nodiscard]] std::vector<TransportReport> report() const;

  /// Opens a slice or a list of slices to all of the engine's channels, present and future.
  template <std::convertible_to<detail::Source> Data = std::initializer_list<Slice>>
  EngineWindow expose(Data&& data, Access access = Access::read_write, Exposure exposure = Exposure::served) {
    return open_window(std::forward<Data>(data), detail::allowed_access<Data>(access), exposure);
  }

 private:
  friend detail::Internals;

  static std::shared_ptr<detail::EngineImpl> start(const NodeMaker& make_node, const Options& options,
                                                   const EngineOptions& engine_options);
  void shut_down() noexcept;
  EngineWindow open_window(const detail::Source& memory, Access access, Exposure exposure);

  std::shared_ptr<detail::EngineImpl> impl_;
};

/// A set of transports that any thread may use, such as `Engine<Shm, Tcp>`. Its peer is an engine or a node.
template <std::derived_from<detail::TransportName>... Transports>
class Engine : public AnyEngine {
 public:
  Engine() : Engine{Options{}} {}

  explicit Engine(const Options& options, const EngineOptions& engine_options = {})
      : AnyEngine{[](const Options& own) -> AnyNode { return Node<Transports...>{own}; }, options,
                  engine_options} {}
};

}  // namespace headrace
