// A NIC that places into the stand-in GPU's memory, by each route in turn.
#include "cuda/harness/cases.hpp"
#include "rdma/harness/exchange.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

constexpr std::size_t gpu_load = large + 4321;

// Passes a message between two device buffers, and expects both ends to name the route for all of it.
void expect_route(Link& link, hr::GpuRoute route) {
  hr::Buffer source = link.tx_node.allocate(gpu_load, gpu);
  hr::Buffer destination = link.rx_node.allocate(gpu_load, gpu);
  pass(link, source, destination, 1);
  EXPECT(use_of(link.tx, route).sent == gpu_load && use_of(link.rx, route).received == gpu_load);
}

TEST_CASE("dma-buf is the first choice, with no copy and no second registration of a buffer", "[gpu]") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  check_with_driver([&] {
    const Spy spy{{.memory_windows = windows}};
    Link link{backend()};
    expect_route(link, hr::GpuRoute::dma_buf);
    EXPECT(spy.bytes_read_to_gpu == gpu_load && spy.peer_registrations == 0);

    hr::Buffer source = link.tx_node.allocate(large / 8, gpu);
    hr::Buffer destination = link.rx_node.allocate(large / 8, gpu);
    pass(link, source, destination, 2);
    const std::size_t registrations = spy.dma_buf_registrations;
    pass(link, source, destination, 3);
    EXPECT(spy.dma_buf_registrations == registrations);
    EXPECT(link.tx.stats().bytes_copied == 0 && link.rx.stats().bytes_copied == 0);
    EXPECT(counters().registered_bytes == 0);
  });
}

TEST_CASE("a source by dma-buf is registered once for all channels", "[gpu]") {
  const bool trusted = GENERATE(false, true);
  CAPTURE(trusted);
  check_with_driver([&] {
    Backend chosen = backend();
    chosen.options.rdma.trusted_peers = trusted;
    const Spy spy;
    Link link{chosen};
    hr::Buffer source = link.tx_node.allocate(large / 8, gpu);
    hr::Buffer destination = link.rx_node.allocate(large / 8, gpu);
    pass(link, source, destination, 1);
    const std::size_t registrations = spy.dma_buf_registrations;
    const bool shares_domain = !fallback_about(link.tx.stats(), "memory windows");
    link.tx = link.tx_node.connect(link.listener.address());
    link.rx = link.accept();
    pass(link, source, destination, 2);
    EXPECT(spy.dma_buf_registrations == (shares_domain ? 1 : 2) * registrations);
  });
}

TEST_CASE("the short ends of a gathered chunk's ranges are not left to the CPU", "[gpu]") {
  check_with_driver([] {
    const Spy spy;
    Link link{backend()};
    hr::Buffer source = filled(link.tx_node, 64 * kib, 1);
    hr::Buffer destination = link.rx_node.allocate(32 * kib, gpu);
    // The last READ, which ends the chunk, is of one byte.
    pass_pieces(link, {source.slice(0, 32 * kib - 41), source.slice(40 * kib, 40), source.slice(48 * kib, 1)},
                {destination});
    EXPECT(spy.cpu_touches == 0 && spy.bytes_read_to_gpu == destination.size());
  });
}

TEST_CASE("without dma-buf in the GPU or the NIC, peer memory serves, and stats say why", "[gpu]") {
  const bool in_gpu = GENERATE(false, true);
  CAPTURE(in_gpu);
  check_with_driver([&] {
    control().abilities.dma_buf = in_gpu;
    const Spy spy{{.dma_buf = !in_gpu}};
    Link link{backend()};
    expect_route(link, hr::GpuRoute::peer_memory);
    EXPECT(spy.bytes_read_to_gpu == gpu_load && spy.dma_buf_registrations == 0);
    EXPECT_WORDS(use_of(link.rx, hr::GpuRoute::peer_memory).reasons, "dma-buf");
  });
}

TEST_CASE("with neither, everything is staged, and stats name both missing pieces", "[gpu]") {
  check_with_driver([] {
    const Spy spy{{.dma_buf = false, .peer_memory = false}};
    Link link{backend()};
    expect_route(link, hr::GpuRoute::staged);
    for (const hr::Channel* channel : {&link.tx, &link.rx}) {
      EXPECT_WORDS(use_of(*channel, hr::GpuRoute::staged).reasons, "dma-buf");
      EXPECT_WORDS(use_of(*channel, hr::GpuRoute::staged).reasons, "peermem");
    }
    buffer_memory = gpu;
    exchange_everything(link, 5 * large);
    EXPECT(spy.bytes_read_to_gpu == 0);
  });
}

TEST_CASE("with direct_rdma off, the NIC is given no device memory", "[gpu]") {
  check_with_driver([] {
    const Spy spy;
    Backend chosen = backend();
    chosen.options.gpu.direct_rdma = false;
    Link link{chosen};
    expect_route(link, hr::GpuRoute::staged);
    EXPECT(spy.dma_buf_registrations == 0 && spy.peer_registrations == 0);
    EXPECT_WORDS(use_of(link.rx, hr::GpuRoute::staged).reasons, "direct_rdma");
  });
}

TEST_CASE("an unaligned slice of a plain or a growable block is placed directly, and exactly", "[gpu]") {
  const bool dma_buf = GENERATE(true, false);
  const bool growable = GENERATE(false, true);
  CAPTURE(dma_buf, growable);
  check_with_driver([&] {
    constexpr std::size_t size = 40 * kib + 3;
    // The plain block is not page-aligned itself, and the slice of the growable one lies in two segments.
    const std::size_t margin = growable ? stand_in::segment_size - 5001 : 5001;
    control().abilities.growable_segments = growable;
    const Spy spy{{.dma_buf = dma_buf}};
    const DeviceMemory here{size + 2 * margin};
    const DeviceMemory there{size + 2 * margin};
    Link link{backend()};
    hr::Buffer whole = link.rx_node.adopt(there.span(), gpu);
    zero(whole);
    hr::Buffer source = link.tx_node.adopt(here.span().subspan(margin + 2, size), gpu);
    hr::Buffer destination = link.rx_node.adopt(there.span().subspan(margin, size), gpu);
    pass(link, source, destination, 1);
    EXPECT(all_zero(whole.slice(0, margin)) && all_zero(whole.slice(margin + size)));
    EXPECT(use_of(link.rx, dma_buf ? hr::GpuRoute::dma_buf : hr::GpuRoute::peer_memory).received == size);
  });
}

TEST_CASE("nothing is inlined from device memory, or scattered into it by the CPU", "[gpu]") {
  // The second leaves a tail of one byte after each full READ.
  const std::uint32_t message_size = GENERATE(1U << 30U, 8U << 10U);
  CAPTURE(message_size);
  check_with_driver([&] {
    const Spy spy{{.message_size = message_size}};
    Link link{backend()};
    hr::Buffer source = link.tx_node.allocate(large + 64, gpu);
    hr::Buffer destination = link.rx_node.allocate(source.size(), gpu);
    const hr::Window window = link.rx.expose(destination);
    for (const std::size_t size :
         {std::size_t{1}, std::size_t{64}, std::size_t{65}, 32 * kib + 1, large + 64}) {
      pass(link, source.slice(0, size), destination.slice(0, size), size);
      zero(source.slice(0, size));
      EXPECT_OK(link.finish(link.tx.read(window.token(), 0, source.slice(0, size))));
      EXPECT(matches(source.slice(0, size), size));
    }

    fill(source, 1);
    std::array requests{
        link.tx.send(tag, {source.slice(0, 9), source.slice(9, 64 * kib), source.slice(64 * kib + 9)}),
        link.rx.recv(tag, {destination.slice(0, 64), destination.slice(64, 64 * kib - 30),
                           destination.slice(64 * kib + 34)})};
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(matches(destination, 1));
    EXPECT(spy.cpu_touches == 0 && spy.bytes_read_to_gpu > 2 * large);
  });
}

TEST_CASE("a GPU that needs a flush gets one after the last READ, before the request ends", "[gpu]") {
  const bool needed = GENERATE(true, false);
  CAPTURE(needed);
  check_with_driver([&] {
    control().abilities.needs_flush = needed;
    const Spy spy;
    Link link{backend()};
    const hr::Buffer host = filled(link.tx_node, gpu_load, 1);
    hr::Buffer device = link.rx_node.allocate(gpu_load, gpu);
    const hr::Window from = link.tx.expose(host);
    const hr::Window to = link.rx.expose(device);
    const auto expect_flushed = [&](hr::Request request) {
      EXPECT_OK(link.finish(request));
      EXPECT(needed ? gpu_flushes() > spy.flushes_at_last_read : gpu_flushes() == 0);
    };
    const hr::Request send = link.tx.send(tag, host);
    expect_flushed(link.rx.recv(tag, device));
    expect_flushed(link.rx.read(from.token(), 0, device));
    expect_flushed(link.tx.write(to.token(), 0, host));
    EXPECT(spy.bytes_read_to_gpu == 3 * gpu_load);
  });
}

TEST_CASE("a message striped over a direct and a staged rail ends only when all is visible", "[gpu]") {
  check_with_driver([] {
    constexpr std::size_t size = 6 * large;
    control().abilities.needs_flush = true;
    const Spy spy;
    Backend chosen = rdma_tcp_backend();
    chosen.options.schedule.mode = hr::ScheduleMode::weighted;
    chosen.options.schedule.rail_timeout = patience();  // a rail whose copies are held has not failed
    Link link{chosen};
    const hr::Buffer source = filled(link.tx_node, size, 1);
    hr::Buffer destination = link.rx_node.allocate(size, gpu);
    control().copies_held = true;
    const hr::Request send = link.tx.send(tag, source);
    hr::Request receive = link.rx.recv(tag, destination);
    link.poll_until([&] { return counters().pending_copies > 0 && touched(destination); });
    link.settle();
    EXPECT(!receive.test());

    control().copies_held = false;
    EXPECT_OK(link.finish(receive));
    EXPECT(matches(destination, 1) && gpu_flushes() > spy.flushes_at_last_read);
    const std::uint64_t direct = use_of(link.rx, hr::GpuRoute::dma_buf).received;
    const std::uint64_t staged = use_of(link.rx, hr::GpuRoute::staged).received;
    EXPECT(direct > 0 && staged > 0 && direct + staged == size);
  });
}

}  // namespace
}  // namespace test
