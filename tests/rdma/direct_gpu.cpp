// Direct exposures of the stand-in GPU's memory.
#include "cuda/harness/cases.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("a direct window on a GPU is read and written with no copy and no owner", "[gpu]") {
  const bool dma_buf = GENERATE(true, false);
  CAPTURE(dma_buf);
  check_with_driver([&] {
    control().abilities.dma_buf = dma_buf;
    Link link{backend()};
    hr::Buffer memory = link.rx_node.allocate(large, gpu);
    const hr::Window window = link.expose(memory.slice(100), hr::Access::read_write, hr::Exposure::direct);
    hr::Buffer local = filled(link.tx_node, large - 100, 1, gpu);
    EXPECT_OK(link.tx.write(window.token(), 0, local).wait(patience()));
    EXPECT(all_zero(memory.slice(0, 100)) && matches(memory.slice(100), 1));
    zero(local);
    EXPECT_OK(link.tx.read(window.token(), 0, local).wait(patience()));
    EXPECT(matches(local, 1));
    const RouteUse use = use_of(link.tx, dma_buf ? hr::GpuRoute::dma_buf : hr::GpuRoute::peer_memory);
    EXPECT(use.sent == local.size() && use.received == local.size() && link.tx.stats().bytes_copied == 0);
  });
}

TEST_CASE("a GPU that needs a flush gets one before a direct write's notice, and after a direct read",
          "[gpu]") {
  check_with_driver([] {
    control().abilities.needs_flush = true;
    Link link{backend()};
    hr::Buffer memory = link.rx_node.allocate(large, gpu);
    const hr::Window window = link.expose(memory, hr::Access::read_write, hr::Exposure::direct);
    hr::Buffer local = filled(link.tx_node, large, 1, gpu);
    EXPECT_OK(link.tx.write(window.token(), 0, local, {tag}).wait(patience()));
    EXPECT(gpu_flushes() == 0);
    EXPECT_OK(link.rx.recv(tag, hr::Slice{}).wait(patience()));
    EXPECT(gpu_flushes() == 1);
    EXPECT_OK(link.tx.read(window.token(), 0, local).wait(patience()));
    EXPECT(gpu_flushes() == 2);

    // Without a notice nothing would make the owner flush, so it serves the write.
    EXPECT_OK(link.finish(link.tx.write(window.token(), 0, local)));
    EXPECT(gpu_flushes() == 3 && matches(memory, 1));
    EXPECT_WORDS(fallback_about(link.tx.stats(), "direct access").value_or(""), "notice");
  });
}

TEST_CASE("a direct read with a piece that is too short for a NIC to place on a GPU is served", "[gpu]") {
  check_with_driver([] {
    Link link{backend()};
    const hr::Buffer memory = filled(link.rx_node, large, 1);
    const hr::Window window = link.expose(memory, hr::Access::read, hr::Exposure::direct);
    hr::Buffer local = link.tx_node.allocate(large, gpu);
    EXPECT_OK(link.finish(link.tx.read(window.token(), {{local.slice(8), 8}, {local.slice(0, 8), 0}})));
    EXPECT(matches(local, 1));
    EXPECT_WORDS(fallback_about(link.tx.stats(), "direct access").value_or(""), "64 bytes");
  });
}

TEST_CASE("a direct window on a GPU that the NIC may not reach is served, and stats say why", "[gpu]") {
  check_with_driver([] {
    Backend chosen = backend();
    chosen.options.gpu.direct_rdma = false;
    Link link{chosen};
    hr::Buffer memory = link.rx_node.allocate(large, gpu);
    const hr::Window window = link.expose(memory, hr::Access::read_write, hr::Exposure::direct);
    EXPECT_OK(link.finish(link.tx.write(window.token(), 0, filled(link.tx_node, large, 1))));
    EXPECT(matches(memory, 1));
    EXPECT_WORDS(fallback_about(link.rx.stats(), "direct exposure").value_or(""), "direct_rdma");
  });
}

TEST_CASE("direct writes that follow a stream go on while notices wait for the owner", "[gpu]") {
  check_with_driver([] {
    Link link{backend()};
    hr::Buffer memory = link.rx_node.allocate(small);
    const hr::Window window = link.expose(memory, hr::Access::read_write, hr::Exposure::direct);
    const hr::Buffer source = filled(link.tx_node, small, 1, gpu);
    hr::Buffer copy = link.tx_node.allocate(small);
    const Stream stream;
    const Bytes notice(3 * kib);
    std::vector<hr::Request> writes(60);  // more than a rail has credit for
    for (hr::Request& write : writes) {
      link.tx.follow(stream.get());
      write = link.tx.write(window.token(), 0, source, {tag, notice});
      EXPECT_OK(link.tx.read(window.token(), 0, copy).wait(patience()));
    }
    EXPECT(!writes.back().test());
    EXPECT(link.finish_all(writes) == success);
  });
}

TEST_CASE("a direct write that must be served waits for no stream that was followed after it", "[gpu]") {
  check_with_driver([] {
    Backend chosen = backend();
    chosen.options.gpu.direct_rdma = false;
    Link link{chosen};
    hr::Buffer memory = link.rx_node.allocate(large);
    const hr::Window window = link.expose(memory, hr::Access::read_write, hr::Exposure::direct);
    const hr::Buffer source = filled(link.tx_node, large, 1, gpu);
    const Stream stream;
    stream.stall();
    hr::Request write = link.tx.write(window.token(), 0, source);
    link.tx.follow(stream.get());
    EXPECT_OK(link.finish(write));
    EXPECT(matches(memory, 1));
    EXPECT_WORDS(fallback_about(link.tx.stats(), "direct access").value_or(""), "direct_rdma");
    stream.resume();
  });
}

}  // namespace
}  // namespace test
