// Joins two rails of Fabric with no channel above them, so that a test decides what fills each packet.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <headrace/transport/fabric/driver.hpp>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace test {

// Has room for one chunk at a time, as a channel has for only a few when it stages for a GPU.
struct NarrowFabricSink {
  static constexpr std::size_t chunk_size = 4096;

  NarrowFabricSink() { room.assign({bytes.data(), bytes.size(), nullptr}); }

  void on_up() { up = true; }
  void on_down(headrace::detail::Failure why) { failure = std::move(why); }
  static bool on_frame(headrace::detail::FrameHeader /*header*/, std::span<const std::byte> /*body*/) {
    return true;
  }
  headrace::detail::ChunkTarget claim(headrace::detail::ChunkHeader /*header*/, std::size_t /*length*/) {
    if (claimed != placed) return {};
    ++claimed;
    return {room, 0};
  }
  void on_placed() { ++placed; }
  void on_released() { ++released; }
  static void on_writable() {}
  static bool peer_has_polled() { return true; }

  std::vector<std::byte> bytes = std::vector<std::byte>(chunk_size);
  headrace::detail::Segments room;
  bool up = false;
  headrace::detail::Failure failure;
  std::size_t claimed = 0;
  std::size_t placed = 0;
  std::size_t released = 0;
};

// The provider must name its endpoints by itself, as EFA does.
class FabricRailPair {
 public:
  using Driver = headrace::detail::fabric::Driver<NarrowFabricSink>;

  explicit FabricRailPair(const std::string& provider) : driver_{{with_provider(provider), poller_}} {
    headrace::detail::RailParams params;
    params.secret = headrace::detail::make_secret();
    std::string offer;
    rails[0] = driver_.offer(sinks[0], params, offer);
    params.offer = offer;
    rails[1] = driver_.dial(sinks[1], params);
    rails[0]->take_answer(rails[1]->answer());
  }

  // Gives false if `done` does not hold in time.
  template <class Done>
  bool poll_until(Done done, std::chrono::nanoseconds limit) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!done() && std::chrono::steady_clock::now() < deadline) driver_.poll();
    return done();
  }

 private:
  const headrace::Options& with_provider(const std::string& provider) {
    options_.fabric.provider = provider;
    return options_;
  }

  headrace::Options options_;
  headrace::detail::Poller poller_;
  Driver driver_;

 public:
  std::array<NarrowFabricSink, 2> sinks;
  std::array<std::unique_ptr<Driver::Rail>, 2> rails;
};

}  // namespace test
