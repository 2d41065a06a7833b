// What the CUDA cases share. Those that use `control` are tagged [stand-in]; the rest run on a real GPU too.
#pragma once

#include <headrace/cuda.hpp>

#include "cuda/harness/driver.hpp"
#include "support/hub.hpp"

namespace test {

inline const hr::Memory gpu = hr::Memory::cuda(0);

// Runs `body` in a child in which CUDA is not yet initialised, so that it can set the driver up, or fork
// peers that use CUDA themselves. Any misuse of the driver fails it.
void check_with_driver(const std::function<void()>& body);

// `Hub::spawn`, with the same check on the peer.
Peer spawn_with_driver(Hub& hub, const std::function<void(Remote&)>& body);

// Sends one message with a pattern for `seed`, and checks every byte.
void pass(Link& link, hr::Slice source, hr::Slice destination, std::uint64_t seed);

// The sum of the entries for one route.
struct RouteUse {
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  std::string reasons;
};

RouteUse use_of(const hr::Channel& channel, hr::GpuRoute route);

void expect_words(const std::string& text, std::string_view words, const char* file, int line);

}  // namespace test

#define EXPECT_WORDS(text, words) ::test::expect_words(text, words, __FILE__, __LINE__)
