// Contract 13: a kernel that is launched once a request has ended sees all of its bytes.
#include "cuda/harness/kernel.hpp"
#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

TEST_CASE("a kernel launched at the end of a receive finds every byte") {
  Backend chosen = each_backend();
  const bool two_addresses = GENERATE(false, true);
  CAPTURE(two_addresses);
  if (two_addresses) chosen.listen = "127.0.0.1:0,127.0.0.2:0";
  check_with_driver([&] {
    Link link{chosen};
    const Comparer kernel;
    for (const std::size_t size : {std::size_t{1}, small + 1, 9 * large + 3}) {
      const hr::Buffer source = filled(link.tx_node, size, size, gpu);
      hr::Buffer destination = link.rx_node.allocate(size, gpu);
      EXPECT(kernel.differences(source, destination) > size / 2);  // so the kernel can tell

      hr::Request send = link.tx.send(tag, source);
      EXPECT_OK(link.finish(link.rx.recv(tag, destination)));
      EXPECT(kernel.differences(source, destination) == 0);
      EXPECT_OK(link.finish(send));
    }
  });
}

TEST_CASE("a kernel finds every byte that came by IPC") {
  check_with_driver([] {
    constexpr std::size_t size = 16 * large + 1;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      EXPECT_OK(remote.channel.send(tag, filled(remote.node, size, 1, gpu)).wait(patience()));
      remote.serve();
    });
    const Comparer kernel;
    const hr::Buffer expected = filled(hub.node, size, 1, gpu);
    hr::Buffer destination = hub.node.allocate(size, gpu);
    EXPECT_OK(peer.channel.recv(tag, destination).wait(patience()));
    EXPECT(kernel.differences(expected, destination) == 0);
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == size);
  });
}

}  // namespace
}  // namespace test
