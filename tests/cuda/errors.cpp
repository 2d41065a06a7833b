// What is said when there is no GPU to be had, and when it fails.
#include <dlfcn.h>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

bool driver_hidden = false;

Thrown allocation_error(hr::AnyNode& node, hr::Memory memory, std::size_t size = small) {
  return thrown_by([&] { return node.allocate(size, memory); });
}

TEST_CASE("with no driver, CUDA memory is refused by name, and all else works") {
  check_in_child([] {
    driver_hidden = true;
    Link link{tcp_backend()};
    const Thrown error = allocation_error(link.tx_node, gpu);
    EXPECT_CODE(error.code, hr::Errc::no_gpu);
    EXPECT_WORDS(error.text, "libcuda.so.1");
    Bytes bytes(small);
    EXPECT_CODE(thrown_by([&] { return link.tx_node.adopt(bytes, gpu); }).code, hr::Errc::no_gpu);

    hr::Buffer pinned = link.tx_node.allocate(64 * kib, hr::Memory::pinned);
    Bytes destination(pinned.size());
    pass(link, pinned, destination, 1);
  });
}

TEST_CASE("with no device, CUDA memory is refused each time") {
  check_with_driver([] {
    checked(::setenv("CUDA_VISIBLE_DEVICES", "", 1), "setenv");
    hr::AnyNode node = tcp_backend().node();
    for (int attempt = 0; attempt < 2; ++attempt) {
      const Thrown error = allocation_error(node, gpu);
      EXPECT_CODE(error.code, hr::Errc::no_gpu);
      EXPECT_WORDS(error.text, "device");
    }
  });
}

TEST_CASE("a device that does not exist is named, and the others still serve") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    for (const int device : {-1, 99}) {
      const Thrown error = allocation_error(node, hr::Memory::cuda(device));
      EXPECT_CODE(error.code, hr::Errc::no_gpu);
      EXPECT_WORDS(error.text, std::to_string(device));
    }
    EXPECT(node.allocate(small, gpu).size() == small);
  });
}

TEST_CASE("more memory than the device has is refused, and harms nothing") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    const Thrown error = allocation_error(node, gpu, 64 * mib * mib);
    EXPECT(error.code == std::errc::not_enough_memory);
    EXPECT_WORDS(error.text, "CUDA");
    EXPECT(all_zero(node.allocate(small, gpu)));
  });
}

TEST_CASE("a forked child is refused CUDA, and leaves its parent's memory alone") {
  check_with_driver([] {
    Link link{tcp_backend()};
    hr::Buffer source = link.tx_node.allocate(large, gpu);
    hr::Buffer pinned = link.rx_node.allocate(large, hr::Memory::pinned);
    pass(link, source, pinned, 1);
    Child{[&](const Line&) {
      hr::AnyNode own = tcp_backend().node();
      const Thrown error = allocation_error(own, gpu);
      EXPECT_CODE(error.code, hr::Errc::no_gpu);
      EXPECT_WORDS(error.text, "fork");
      EXPECT(own.allocate(small, hr::Memory::pinned).size() == small);
      destroy(source);
      destroy(pinned);
      destroy(link.tx);
      destroy(link.tx_node);
      EXPECT(driver_misuse().empty());
    }}.join();
    pass(link, source, pinned, 2);
  });
}

TEST_CASE("a driver older than the toolkit serves", "[stand-in]") {
  const int version = GENERATE(11040, 12000);
  CAPTURE(version);
  check_with_driver([&] {
    control().abilities.version = version;
    Link link{tcp_backend()};
    hr::Buffer source = link.tx_node.allocate(large, gpu);
    hr::Buffer destination = link.rx_node.allocate(large, gpu);
    pass(link, source, destination, 1);
  });
}

TEST_CASE("a broken context fails the channel that uses it, and no other", "[stand-in]") {
  const Backend chosen = each_backend();
  const bool sending = GENERATE(false, true);
  const std::size_t size = GENERATE(as<std::size_t>{}, small, 8 * large);
  CAPTURE(sending, size);
  check_with_driver([&] {
    Link link{chosen};
    hr::Channel own = link.tx_node.connect(link.listener.address());
    hr::Channel peers = link.accept();
    hr::Buffer device = filled(link.tx_node, size, 1, gpu);
    Bytes host = pattern(size, 2);
    control().copies_held = true;
    if (size == small) control().sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    hr::Request request = sending ? own.send(tag, device) : own.recv(tag, device);
    hr::Request other = sending ? peers.recv(tag, std::span{host}) : peers.send(tag, std::span{host});
    link.poll_until([&] { return size == small || counters().pending_copies > 0; });
    control().sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;

    EXPECT_CODE(link.finish(request).error, hr::Errc::gpu_failure);
    EXPECT(own.stats().state == hr::ChannelState::failed);
    EXPECT_WORDS(own.stats().reason, "ILLEGAL_ADDRESS");
    const std::error_code at_peer = link.finish(other).error;
    EXPECT(at_peer || !sending);
    EXPECT(link.carries(large));
    EXPECT_CODE(allocation_error(link.tx_node, gpu).code, hr::Errc::gpu_failure);
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap sets these names
extern "C" {

void* __real_dlopen(const char* name, int flags);

// Looks where there is no driver, so that the case runs on a machine that has one.
void* __wrap_dlopen(const char* name, int flags) {
  return __real_dlopen(driver_hidden ? (std::string{"/nonexistent/"} + name).c_str() : name, flags);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace test
