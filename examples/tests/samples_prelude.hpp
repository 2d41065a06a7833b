// What the manual's fragments take for granted. Nothing here is defined, since they are never linked.
#pragma once

#include <sys/epoll.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <queue>
#include <span>

#include <headrace/engine.hpp>
#include <headrace/feed.hpp>
#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

namespace hr = headrace;
using namespace std::chrono_literals;
using Node = hr::Node<hr::Shm, hr::Tcp>;

extern Node node;
extern hr::Channel channel;
extern hr::Buffer table;
extern hr::Buffer destination;
extern hr::Buffer word;
extern hr::WindowToken token;
extern std::queue<hr::Buffer> batches;
extern bool serving;
extern int epoll;
extern CUstream_st* stream;
extern std::byte* device_pointer;

void train(std::span<const std::byte> batch);
void handle_ended_requests();
void decode(std::uint64_t sample, std::span<std::uint8_t> images, std::size_t row);
void step(const hr::feed::Tensor& images);

struct Sampler {
  [[nodiscard]] bool done() const;
  std::vector<std::uint64_t> draw();
};
extern Sampler sampler;
void launch_kernel(CUstream_st* on, const void* data, std::size_t size);
