#include "greeting.hpp"

#include <cstddef>
#include <span>
#include <stdexcept>

namespace bench {
namespace {

constexpr std::uint64_t own_version = 3;
constexpr std::size_t first_greeting_size = offsetof(Greeting, version);

std::array<char, 16> padded(const std::string& tool) {
  std::array<char, 16> name{};
  tool.copy(name.data(), name.size());
  return name;
}

/// A listener of version 1 gives no answer to a longer greeting, and closes the channel.
std::uint64_t listeners_version(Link& link) {
  std::uint64_t version = 0;
  const hr::Result got = link.recv(value_tag, std::as_writable_bytes(std::span{&version, 1}));
  if (got.error == hr::Errc::closed) return 1;
  link.check(got);
  return version;
}

std::string versions_text(std::uint64_t connectors, std::uint64_t listeners) {
  return "the connecting end speaks version " + std::to_string(connectors) +
         " of the tools' protocol, and the listening end version " + std::to_string(listeners);
}

}  // namespace

void greet(Link& link, const std::string& tool, const Settings& settings) {
  // It names the oldest version that can serve the run.
  const bool direct = settings.shape.direct != 0;
  const Greeting greeting{padded(tool), settings.sizes.size(), settings.idle_channels,
                          direct ? own_version : 2, settings.shape};
  if (settings.shape == Shape{}) {
    link.check(link.send(value_tag, std::as_bytes(std::span{&greeting, 1}).first(first_greeting_size)));
    return;
  }
  link.send_value(greeting);
  if (const std::uint64_t version = listeners_version(link); version < greeting.version) {
    throw std::runtime_error(versions_text(own_version, version) + ", which has no " +
                             (direct ? "--direct" : "--op or --piece") + "; run this release at both ends");
  }
}

Greeting take_greeting(Link& link, const std::string& tool, const Settings& settings) {
  const auto greeting = link.receive_value<Greeting>(first_greeting_size);
  if (greeting.version > 1) {
    // The answer must arrive even if this end now stops, or it would be taken for one of version 1.
    link.send_value(own_version);
    link.check(link.visit([](auto& channel) { return channel.flush().wait(); }));
  }
  if (greeting.tool != padded(tool)) throw std::runtime_error("the connecting end is not " + tool);
  if (greeting.version > own_version) throw std::runtime_error(versions_text(greeting.version, own_version));
  const Shape& own = settings.shape;
  if (own.operation != Operation::send && own.operation != greeting.shape.operation)
    throw std::runtime_error("the same --op is needed at the connecting end");
  if (own.piece != 0 && own.piece != greeting.shape.piece)
    throw std::runtime_error("the same --piece is needed at the connecting end");
  if (own.direct > greeting.shape.direct)
    throw std::runtime_error("--direct is needed at the connecting end too");
  return greeting;
}

}  // namespace bench
