#include "support/link.hpp"

namespace test {

Link::Link(const Backend& dialling, const Backend& listening, Route* through)
    : route{through},
      tx_node{dialling.node()},
      rx_node{listening.node()},
      listener{rx_node.listen(listening.listen)},
      tx{tx_node.connect(route != nullptr ? route->lead_to(listener.address()) : listener.address())},
      rx{accept()} {
  EXPECT_OK(finish(tx.ready()));
}

void Link::poll() {
  tx_node.poll();
  if (route != nullptr) route->poll();
  rx_node.poll();
}

void Link::poll_until(const std::function<bool()>& done) {
  repeat_until([&] {
    if (done()) return true;
    poll();
    return false;
  });
}

void Link::settle() {
  // Rounds as well as time, since a busy machine may give this thread almost none of the time.
  constexpr int least_rounds = 2000;
  const Stopwatch watch;
  for (int round = 0; round < least_rounds || watch.elapsed() < a_moment(); ++round) poll();
}

hr::Result Link::finish(hr::Request& request) {
  poll_until([&] { return request.test(); });
  return request.wait(0s);
}

hr::Result Link::finish(hr::Request&& request) {
  hr::Request held = std::move(request);
  return finish(held);
}

std::error_code Link::finish_all(std::span<hr::Request> requests) {
  std::error_code first;
  for (hr::Request& request : requests) {
    const std::error_code error = finish(request).error;
    if (!first) first = error;
  }
  return first;
}

hr::Channel Link::accept() {
  std::optional<hr::Channel> accepted;
  poll_until([&] {
    accepted = listener.try_accept();
    return accepted.has_value();
  });
  return std::move(accepted).value();
}

bool Link::carries(std::size_t size) {
  constexpr hr::Tag probe{0xCA221E5};
  const std::uint64_t seed = tx.stats().messages_sent;
  const Bytes source = pattern(size, seed);
  Bytes destination(size);
  hr::Request send = tx.send(probe, std::span{source});
  const hr::Result got = finish(rx.recv(probe, std::span{destination}));
  EXPECT_OK(got);
  EXPECT_OK(finish(send));
  return got.size == size && destination == source;
}

hr::Buffer allocate(hr::AnyNode& node, std::size_t size) { return node.allocate(size, buffer_memory); }

hr::Buffer filled(hr::AnyNode& node, std::size_t size, std::uint64_t seed, hr::Memory memory) {
  hr::Buffer buffer = node.allocate(size, memory);
  fill(buffer, seed);
  return buffer;
}

Foreign::Foreign(hr::AnyNode& node, hr::Slice memory) {
  if (auto* const address = static_cast<std::byte*>(memory.device_data())) {
    adopted_ = node.adopt({address, memory.size()}, memory.memory());
    slice_ = adopted_;
  } else {
    slice_ = memory.bytes();
  }
}

std::optional<std::string> fallback_about(const hr::ChannelStats& stats, std::string_view word) {
  for (const auto& fallback : stats.fallbacks) {
    if (contains(fallback.what, word) || contains(fallback.reason, word)) return fallback.reason;
  }
  return std::nullopt;
}

}  // namespace test
