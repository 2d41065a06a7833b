// The library spoils no graph that is being captured, and frees nothing that a stream may still use.
#include <future>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

TEST_CASE("allocations, transfers and leases leave a capture whole, on its thread and on another") {
  const Backend chosen = each_backend();
  const bool own_thread = GENERATE(true, false);
  CAPTURE(own_thread);
  check_with_driver([&] {
    Link link{chosen};
    const Stream captured;
    const Stream consumer;
    const hr::Buffer source = filled(link.tx_node, large, 1, gpu);
    std::array<hr::Buffer, 2> got;
    const auto work = [&] {
      hr::Pool pool{link.rx_node.allocate(large, hr::Memory::pinned)};
      for (int round = 0; round < 2; ++round) pool.acquire(large).release_after(consumer.get());
      got = {link.rx_node.allocate(small, gpu), link.rx_node.allocate(large, gpu)};
      link.tx.follow(consumer.get());
      std::array requests{link.tx.send(tag, source.slice(0, small)), link.tx.send(tag, source),
                          link.rx.recv(tag, got[0]), link.rx.recv(tag, got[1])};
      EXPECT_CODE(link.finish_all(requests), success);
    };
    captured.begin_capture();
    std::async(own_thread ? std::launch::deferred : std::launch::async, work).get();
    captured.end_capture();
    EXPECT(matches(got[0], 1) && matches(got[1], 1));
  });
}

TEST_CASE("a stream that is being captured is refused, and keeps its capture") {
  const bool by_default_stream = GENERATE(false, true);
  CAPTURE(by_default_stream);
  check_with_driver([&] {
    Link link{tcp_backend()};
    const InContext context{0};
    // The default stream waits for a blocking one, and so would join its capture.
    const Stream captured{by_default_stream ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING};
    CUstream stream = by_default_stream ? nullptr : captured.get();
    hr::Pool pool{link.rx_node.allocate(small, gpu)};
    hr::Buffer lease = pool.acquire(small);
    captured.begin_capture();
    for (const Thrown& error :
         {thrown_by([&] { lease.release_after(stream); }), thrown_by([&] { link.tx.follow(stream); })}) {
      EXPECT_CODE(error.code, hr::Errc::gpu_failure);
      EXPECT_WORDS(error.text, "captured");
    }
    EXPECT(lease.size() == small && !pool.try_acquire(small));
    captured.end_capture();
    lease.release_after(stream);
    EXPECT(pool.acquire(small).size() == small && link.carries());
  });
}

TEST_CASE("a lease stays held while its fence cannot be asked, and comes back once its context is dead",
          "[stand-in]") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    const Stream stream;
    hr::Pool pool{node.allocate(small, gpu)};
    stream.stall();
    pool.acquire(small).release_after(stream.get());
    control().capturing = true;
    EXPECT(!pool.try_acquire(small));
    control().query_error = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    EXPECT(!pool.try_acquire(small));
    control().query_error = CUDA_SUCCESS;
    EXPECT(!pool.try_acquire(small));
    control().sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    EXPECT(pool.try_acquire(small));
  });
}

TEST_CASE("waiting for all streams is refused ahead of a blocking stream's capture") {
  check_with_driver([] {
    const InContext context{0};
    hr::detail::PinningRuntime& runtime = *hr::detail::find_pinning_runtime();
    if (!runtime.can_record_all()) throw Unsupported{"it needs a driver for CUDA 12.5"};
    const Stream captured{CU_STREAM_DEFAULT};
    captured.begin_capture();
    EXPECT_WORDS(thrown_by([&] { return runtime.record_all(); }).text, "captured");
    captured.end_capture();
    EXPECT(runtime.record_all() != nullptr);
  });
}

TEST_CASE("the stand-in spoils a capture for an unsafe call, by the thread's mode", "[stand-in]") {
  const CUstreamCaptureMode mode =
      GENERATE(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  CAPTURE(mode);
  check_with_driver([&] {
    const InContext context{0};
    const Stream captured;
    const Stream other;
    captured.begin_capture();
    const CUresult waited = std::async(std::launch::async, [&] {
                              const InContext same{0};
                              CUstreamCaptureMode own = mode;
                              EXPECT_CU(DRIVER(cuThreadExchangeStreamCaptureMode)(&own));
                              return DRIVER(cuStreamSynchronize)(other.get());
                            }).get();
    CUgraph graph = nullptr;
    const CUresult ended = DRIVER(cuStreamEndCapture)(captured.get(), &graph);
    const bool spoils = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    EXPECT(waited == (spoils ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS));
    EXPECT(ended == (spoils ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS));
    counters().last_misuse = "";
  });
}

}  // namespace
}  // namespace test
