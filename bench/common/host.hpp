// What moves the bytes of one end: a node, or under --threads an engine.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <variant>

#include <headrace/engine.hpp>
#include <headrace/headrace.hpp>

namespace bench {

namespace hr = headrace;

using AnyHost = std::variant<hr::AnyNode, hr::AnyEngine>;
using AnyListener = std::variant<hr::Listener, hr::EngineListener>;
using AnyChannel = std::variant<hr::Channel, hr::EngineChannel>;
using AnyRequest = std::variant<hr::Request, hr::EngineRequest>;

class Host {
 public:
  explicit Host(AnyHost host) : host_{std::move(host)} {}

  AnyListener listen(const std::string& addresses) {
    return std::visit([&](auto& host) { return AnyListener{host.listen(addresses)}; }, host_);
  }

  AnyChannel connect(const std::string& addresses) {
    return std::visit([&](auto& host) { return AnyChannel{host.connect(addresses)}; }, host_);
  }

  hr::Buffer allocate(std::size_t size, hr::Memory memory) {
    return std::visit([&](auto& host) { return host.allocate(size, memory); }, host_);
  }

  /// Keeps a node's rails busy while this thread computes. An engine needs no help.
  void poll() {
    if (auto* const node = std::get_if<hr::AnyNode>(&host_)) node->poll();
  }

 private:
  AnyHost host_;
};

}  // namespace bench
