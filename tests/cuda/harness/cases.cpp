#include "cuda/harness/cases.hpp"

namespace test {
namespace {

void expect_no_misuse() {
  const std::string misuse = driver_misuse();
  expect(misuse.empty(), misuse.c_str(), __FILE__, __LINE__);
}

}  // namespace

void check_with_driver(const std::function<void()>& body) {
  check_in_child([&] {
    prepare_device_access();
    body();
    expect_no_misuse();
  });
}

Peer spawn_with_driver(Hub& hub, const std::function<void(Remote&)>& body) {
  return hub.spawn([&](Remote& remote) {
    body(remote);
    expect_no_misuse();
  });
}

void pass(Link& link, hr::Slice source, hr::Slice destination, std::uint64_t seed) {
  fill(source, seed);
  hr::Request send = link.tx.send(tag, source);
  EXPECT_OK(link.finish(link.rx.recv(tag, destination)));
  EXPECT(matches(destination, seed));
  EXPECT_OK(link.finish(send));
}

RouteUse use_of(const hr::Channel& channel, hr::GpuRoute route) {
  RouteUse use;
  for (const auto& entry : channel.stats().gpu_routes) {
    if (entry.route != route) continue;
    use.sent += entry.bytes_sent;
    use.received += entry.bytes_received;
    use.reasons += entry.reason;
  }
  return use;
}

void expect_words(const std::string& text, std::string_view words, const char* file, int line) {
  expect(contains(text, words), ("'" + std::string{words} + "' is not in '" + text + "'").c_str(), file,
         line);
}

}  // namespace test
