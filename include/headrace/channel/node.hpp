#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/listener.hpp"
#include "headrace/core/options.hpp"
#include "headrace/seam/name.hpp"

namespace headrace {

namespace detail {

struct DriverContext;
struct TransportSlot;

/// It is defined in channel/impl/open_transport.hpp.
template <class T>
TransportSlot open_transport(DriverContext context);

}  // namespace detail

/// A node of any transports: what every `Node<...>` is. Move one into it to choose transports at run
/// time. A node belongs to one thread at a time, and starts none. Destroying it aborts its channels.
/// On an empty or moved-from node, the calls that make or report something throw `Errc::invalid_handle`.
class AnyNode {
 public:
  AnyNode() = default;
  AnyNode(AnyNode&&) noexcept = default;

  /// Destroys the node that is replaced.
  AnyNode& operator=(AnyNode&& other) noexcept {
    if (this != &other) {
      shut_down();
      impl_ = std::move(other.impl_);
    }
    return *this;
  }

  ~AnyNode() { shut_down(); }

  /// Listens on "host:port[,host:port]"; port 0 picks one. Throws for a malformed address, a port in
  /// use, or an address beyond loopback with neither `Options::key` nor `Options::trust_network`.
  [[nodiscard]] Listener listen(std::string_view addresses);

  /// Returns at once, but for looking up host names. Every address gives rails to the same peer. Throws
  /// for a malformed address or an unknown host; other failures end the channel's requests.
  [[nodiscard]] Channel connect(std::string_view addresses);

  /// Zeroed memory of exactly `size` bytes, which the transports can use in place. It may outlive the
  /// node. Throws when it cannot be had or pinned.
  [[nodiscard]] Buffer allocate(std::size_t size, Memory memory = Memory::host);

  /// Wraps the caller's memory, which must outlive the buffer and its requests. Throws when it cannot be
  /// pinned, or is not of the kind named.
  [[nodiscard]] Buffer adopt(std::span<std::byte> bytes, Memory memory = Memory::host);

  /// Does as `Channel::expose`, for the peers of all this node's channels, present and future.
  template <std::convertible_to<detail::Source> Data = std::initializer_list<Slice>>
  Window expose(Data&& data, Access access = Access::read_write, Exposure exposure = Exposure::served) {
    return open_window(std::forward<Data>(data), detail::allowed_access<Data>(access), exposure);
  }

  /// Makes progress without blocking, for about a millisecond at most. True if anything happened.
  bool poll();

  /// Blocks until something happens. False on timeout or after `wake`.
  bool poll(Timeout timeout);

  /// The index of one of this node's requests that has ended. Empty requests, and those whose result was
  /// collected, are skipped. Gives nothing on timeout, after `wake`, or when none is left.
  [[nodiscard]] std::optional<std::size_t> wait_any(std::span<Request> requests, Timeout timeout = forever);

  /// For the caller's event loop. True: sleep until `fd` is readable, then `poll`. False: `poll` first,
  /// and look at the requests and listeners again. It is false if anything has happened since the last `poll`
  /// began.
  [[nodiscard]] bool arm();

  /// The node keeps it. -1 if the node is moved from or inherited through fork.
  [[nodiscard]] int fd() const noexcept;

  /// From any thread, while the node lives: ends the current or the next blocking call early.
  void wake() noexcept;

  /// Each transport: whether it is usable, and how or why not.
  [[nodiscard]] std::vector<TransportReport> report() const;

 private:
  friend detail::Internals;
  template <std::derived_from<detail::TransportName>...>
  friend class Node;

  using Openers = std::initializer_list<detail::TransportSlot (*)(detail::DriverContext)>;

  AnyNode(const Options& options, Openers openers) : impl_{start(options, openers)} {}
  static detail::NodeRef start(const Options& options, Openers openers);
  void shut_down() noexcept;
  Window open_window(const detail::Source& memory, Access access, Exposure exposure);

  detail::NodeRef impl_;
  std::size_t last_found_ = 0;
};

/// One thread's set of transports, such as `Node<Shm, Tcp>`. Two nodes use those that they share.
template <std::derived_from<detail::TransportName>... Transports>
class Node : public AnyNode {
  static_assert(sizeof...(Transports) > 0, "name at least one transport, as in Node<Tcp>");

 public:
  Node() : Node{Options{}} {}

  /// Throws if an option is invalid or no transport is usable. It keeps a copy of the options.
  explicit Node(const Options& options) : AnyNode{options, {&detail::open_transport<Transports>...}} {}
};

}  // namespace headrace
