// What a build with HEADRACE_ASSERTIONS says, as the tests are built.
#include <sys/resource.h>

#include <thread>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

// Runs `body` in a child, and gives what that writes to its standard error before it dies.
std::string last_words_of(const std::function<void()>& body) {
  std::array<int, 2> ends{};
  checked(::pipe(ends.data()), "pipe");
  const Descriptor output{ends[0]};
  Descriptor input{ends[1]};
  const Child child{[&](const Line& /*parent*/) {
    const rlimit no_core{};
    checked(::setrlimit(RLIMIT_CORE, &no_core), "setrlimit");
    checked(::dup2(input.get(), STDERR_FILENO), "dup2");
    body();
  }};
  input = Descriptor{};
  std::string words;
  std::array<char, 1024> part{};
  while (readable(output.get(), patience())) {
    const ssize_t size = ::read(output.get(), part.data(), part.size());
    if (size <= 0) break;
    words.append(part.data(), static_cast<std::size_t>(size));
  }
  return words;
}

TEST_CASE("using one node from two threads at once says so") {
  enum class Use : std::uint8_t { poll, send, stats, destroy_channel };
  const Use use = GENERATE(Use::poll, Use::send, Use::stats, Use::destroy_channel);
  CAPTURE(use);
  const std::string words = last_words_of([&] {
    Link link{Backend::of<ShmNode>()};
    const Bytes source(8);
    Bytes destination(8);
    hr::Request receive = link.tx.recv(tag, std::span{destination});
    // Its node sends this only once the other thread is inside its wait.
    const hr::Buffer load = filled(link.tx_node, large, 1);
    hr::Buffer there = allocate(link.rx_node, large);
    const hr::Request send = link.tx.send(tag, load);
    std::thread waiter{[&] { static_cast<void>(receive.wait(patience())); }};
    EXPECT_OK(link.rx.recv(tag, there).wait(patience()));
    if (use == Use::poll) link.tx_node.poll();
    if (use == Use::send) static_cast<void>(link.tx.send(tag, std::span{source}));
    if (use == Use::stats) static_cast<void>(link.tx.stats());
    if (use == Use::destroy_channel) destroy(link.tx);
    ::_exit(0);
  });
  CHECK(contains(words, "headrace: assertion failed: two threads are using one node at once"));
}

TEST_CASE("a node may pass from one thread to another") {
  Link link{Backend::of<ShmNode>()};
  bool carried = false;
  std::thread{[&] { carried = link.carries(); }}.join();
  CHECK(carried);
  CHECK(link.carries());
}

}  // namespace
}  // namespace test
