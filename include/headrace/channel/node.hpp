#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/intake.hpp"
#include "headrace/channel/listener.hpp"

namespace headrace {

/// A node of any transports: what every `Node<...>` is. Move one into it to choose transports at run
/// time. A node belongs to one thread at a time, and starts none. Destroying it aborts its channels.
class AnyNode {
 public:
  AnyNode() = default;
  AnyNode(AnyNode&&) noexcept = default;

  AnyNode& operator=(AnyNode&& other) noexcept {
    if (this != &other) {
      shut_down();
      inside_ = std::move(other.inside_);
    }
    return *this;
  }

  ~AnyNode() { shut_down(); }

  /// Listens on "host:port[,host:port]"; port 0 picks one. Throws for a malformed address, a port in
  /// use, or an address beyond loopback with neither `Options::key` nor `Options::trust_network`.
  [[nodiscard]] Listener listen(std::string_view addresses) {
    detail::Engine& engine = inside_.require();
    return detail::Inside::make<Listener>(
        detail::Owned<detail::Gate>{engine, std::make_unique<detail::Gate>(engine, addresses)});
  }

  /// Returns at once, but for looking up host names. Every address gives rails to the same peer. Throws
  /// for a malformed address or an unknown host; other failures end the channel's requests.
  [[nodiscard]] Channel connect(std::string_view addresses) {
    detail::Engine& engine = inside_.require();
    auto targets = detail::plan_targets(addresses, engine.options.local_address);
    return detail::Inside::make<Channel>(
        detail::Owned<detail::Link>{engine, std::make_unique<detail::Link>(engine, std::move(targets))});
  }

  /// Zeroed memory of exactly `size` bytes, which the transports can use in place. It may outlive the
  /// node. Throws when it cannot be had or pinned.
  [[nodiscard]] Buffer allocate(std::size_t size, Memory memory = Memory::host) {
    return wrap(detail::Region::allocate(size, memory, inside_.require().maps_buffers()));
  }

  /// Wraps the caller's memory, and pins it if asked. It must outlive the buffer and its requests.
  [[nodiscard]] Buffer adopt(std::span<std::byte> bytes, Memory memory = Memory::host) {
    static_cast<void>(inside_.require());
    return wrap(detail::Region::adopt(bytes, memory));
  }

  /// One round of progress, without blocking. True if anything happened.
  bool poll() { return inside_.usable() && inside_->poll(); }

  /// Blocks until something happens. False on timeout or after `wake`.
  bool poll(Timeout timeout) {
    return inside_.usable() &&
           inside_->wait([](bool worked) { return worked; }, timeout) == detail::Engine::Outcome::done;
  }

  /// The index of one of this node's requests that has ended. Empty requests, and those whose result was
  /// collected, are skipped. Gives nothing on timeout, after `wake`, or when none is left.
  [[nodiscard]] std::optional<std::size_t> wait_any(std::span<Request> requests, Timeout timeout = forever) {
    const auto open = [](const Request& request) { return request.state_ == Request::State::uncollected; };
    const auto find = [&] {
      return std::find_if(requests.begin(), requests.end(),
                          [&](const Request& request) { return open(request) && !request.running(); });
    };
    auto found = find();
    if (inside_.usable() &&
        (found != requests.end() || std::none_of(requests.begin(), requests.end(), open))) {
      inside_->send_off();
    } else if (inside_.usable()) {
      std::uint64_t seen = inside_->endings();
      inside_->wait(
          [&](bool) {
            return std::exchange(seen, inside_->endings()) != inside_->endings() &&
                   (found = find()) != requests.end();
          },
          timeout);
    }
    if (found == requests.end()) return std::nullopt;
    return static_cast<std::size_t>(found - requests.begin());
  }

  /// For the caller's event loop. True: sleep until `fd` is readable, then `poll`. False: `poll` first.
  [[nodiscard]] bool arm() { return inside_.usable() && inside_->arm(); }

  /// The node keeps it. -1 if the node is moved from or inherited through fork.
  [[nodiscard]] int fd() const noexcept { return inside_.usable() ? inside_->poller().fd() : -1; }

  /// From any thread, while the node lives: ends the current or the next blocking call early.
  void wake() noexcept {
    if (inside_.usable()) inside_->poller().wake();
  }

  /// Each transport: whether it is usable, and how or why not.
  [[nodiscard]] std::vector<TransportReport> report() const {
    std::vector<TransportReport> reports;
    for (const detail::TransportSlot& slot : inside_.require().transports()) {
      reports.push_back({std::string{slot.capabilities.name}, slot.driver != nullptr,
                         slot.driver ? slot.driver->describe() : slot.why_not.reason});
    }
    return reports;
  }

 protected:
  AnyNode(const Options& options, std::initializer_list<detail::Engine::Opener> openers)
      : inside_{*new detail::Engine{options, openers}} {}

 private:
  friend detail::Inside;

  static Buffer wrap(std::unique_ptr<detail::Region> region) {
    return detail::Inside::make<Buffer>(detail::whole_block(std::move(region)));
  }

  void shut_down() noexcept {
    if (inside_.usable()) inside_->shut_down();
  }

  detail::EngineRef inside_;
};

/// One thread's set of transports, such as `Node<Shm, Tcp>`. Two nodes use those that they share.
template <detail::Transport<detail::Lane>... Transports>
class Node : public AnyNode {
  static_assert(sizeof...(Transports) > 0, "name at least one transport, as in Node<Tcp>");

 public:
  Node() : Node{Options{}} {}

  /// Throws if an option is invalid or no transport is usable.
  explicit Node(const Options& options) : AnyNode{options, {&detail::open_transport<Transports>...}} {}
};

}  // namespace headrace
