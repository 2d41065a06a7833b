// A prefill process hands the paged KV cache of each prompt to a decode process, once over each transport.
// One write moves a prompt's scattered blocks in every layer, and its notice tells the decoder that they are
// all in place. It takes no arguments.
#include <array>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include <headrace/engine.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "../worker_process.hpp"
#include "cache.hpp"

namespace kv_cache {
namespace {

using examples::WorkerProcess;

constexpr hr::Tag order_tag{1};
constexpr hr::Tag table_tag{2};
constexpr hr::Tag prefilled_tag{3};
constexpr std::chrono::seconds patience{30};

// The two caches differ in size, and so in where each layer starts.
constexpr std::uint64_t prefill_blocks = 160;
constexpr std::uint64_t decode_blocks = 200;
constexpr std::array<std::uint64_t, 3> prompt_pages{1, 37, 120};

/// Asks for a prompt to be prefilled. The decoder's block table follows as a message of its own.
struct Order {
  std::uint64_t prompt = 0;
  std::uint64_t pages = 0;
  hr::WindowToken::Bytes window{};
};

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span{&value, 1});
}

void finish(hr::EngineRequest request) {
  const hr::Result result = request.wait(patience);
  if (result.error) throw std::system_error(result.error);
}

void prefill(hr::AnyEngine engine, const WorkerProcess::Announce& announce) {
  Cache cache{engine, prefill_blocks};
  hr::EngineListener listener = engine.listen("127.0.0.1:0");
  announce(listener.address());
  hr::EngineChannel channel = listener.accept();

  // The receive fails once the decoder has closed the channel.
  for (Order order; !channel.recv(order_tag, bytes_of(order)).wait().error;) {
    const BlockTable ours = cache.take_blocks(order.pages);
    BlockTable theirs(order.pages);
    finish(channel.recv(table_tag, std::as_writable_bytes(std::span{theirs})));
    cache.compute(order.prompt, ours);

    const hr::WindowToken window = hr::WindowToken::from_bytes(order.window);
    const std::uint64_t their_blocks = window.size() / layer_count / block_size;
    const hr::PieceList list = hr::PieceList::blocks(cache.layers, in_every_layer(ours, prefill_blocks),
                                                     in_every_layer(theirs, their_blocks), block_size);
    finish(channel.write(window, list, hr::Notice{prefilled_tag, bytes_of(order.prompt)}));
  }
  finish(channel.close());
}

void decode(hr::AnyEngine engine, const std::string& prefiller, std::string_view transport) {
  Cache cache{engine, decode_blocks};
  // This second cache is filled here, only to check the first. Both start with an old prompt in every block.
  Cache expected{engine, decode_blocks};
  const BlockTable all = expected.take_blocks(decode_blocks);
  cache.compute(prompt_pages.size(), all);
  expected.compute(prompt_pages.size(), all);

  // One window serves every prompt, and would serve every prefiller.
  const hr::EngineWindow window = engine.expose(cache.layers, hr::Access::write);
  hr::EngineChannel channel = engine.connect(prefiller);
  for (std::uint64_t prompt = 0; prompt < prompt_pages.size(); ++prompt) {
    const BlockTable table = cache.take_blocks(prompt_pages[prompt]);
    Order order{prompt, table.size(), window.token().to_bytes()};
    finish(channel.send(order_tag, bytes_of(order)));
    finish(channel.send(table_tag, std::as_bytes(std::span{table})));

    // The engine's thread serves the write while this one computes.
    expected.compute(prompt, table);
    std::uint64_t prefilled = 0;
    finish(channel.recv(prefilled_tag, bytes_of(prefilled)));

    if (prefilled != prompt || !cache.equals(expected))
      throw std::runtime_error("the cache is wrong after prompt " + std::to_string(prompt));
    std::cout << transport << ": prompt " << prompt << " came in " << table.size() * layer_count
              << " blocks; every byte is right, and no other block changed\n";
  }
  finish(channel.close());
}

template <class Transport>
void hand_over(std::string_view transport) {
  // An engine is of no use to a forked child, so each process makes its own.
  const WorkerProcess prefiller{
      [](const WorkerProcess::Announce& announce) { prefill(hr::Engine<Transport>{}, announce); }};
  decode(hr::Engine<Transport>{}, prefiller.address(), transport);
}

}  // namespace
}  // namespace kv_cache

int main() {
  try {
    kv_cache::hand_over<headrace::Tcp>("tcp");
    kv_cache::hand_over<headrace::Shm>("shm");
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "kv_cache: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
