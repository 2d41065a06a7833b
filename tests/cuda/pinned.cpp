// Pinned memory is registered with the driver, so that copies of it are asynchronous.
#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

bool driver_knows(const hr::Buffer& buffer) {
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* value = &type;
  const auto last = reinterpret_cast<CUdeviceptr>(&buffer.bytes().back());
  EXPECT_CU(DRIVER(cuPointerGetAttributes)(1, &attribute, &value, last));
  return type == CU_MEMORYTYPE_HOST;
}

TEST_CASE("pinned memory from before and after CUDA's first use is registered, and ordinary memory is not") {
  const bool by_library = GENERATE(true, false);
  CAPTURE(by_library);
  check_with_driver([&] {
    hr::AnyNode node = tcp_backend().node();
    const hr::Buffer before = node.allocate(64 * kib, hr::Memory::pinned);
    if (by_library) {
      static_cast<void>(node.allocate(small, gpu));
      EXPECT(driver_knows(before));
    } else {
      const InContext another_librarys{0};
    }
    Bytes own(64 * kib + 3);
    const hr::Buffer after = node.allocate(64 * kib, hr::Memory::pinned);
    const hr::Buffer adopted = node.adopt(own, hr::Memory::pinned);
    EXPECT(driver_knows(before) && driver_knows(after) && driver_knows(adopted));
    EXPECT(!driver_knows(node.allocate(64 * kib)));
  });
}

TEST_CASE("register_with_cuda registers pinned memory once there is a context") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    const hr::Buffer pinned = node.allocate(64 * kib, hr::Memory::pinned);
    const auto refusal = [](const hr::Buffer& buffer) {
      return thrown_by([&] { hr::register_with_cuda(buffer); }).code;
    };
    EXPECT_CODE(refusal(pinned), hr::Errc::no_gpu);
    const InContext another_librarys{0};
    for (int call = 0; call < 2; ++call) EXPECT_CODE(refusal(pinned), success);
    EXPECT(driver_knows(pinned));
    EXPECT_CODE(refusal(node.allocate(small)), hr::Errc::wrong_memory);
  });
}

TEST_CASE("pinned memory alone neither initialises CUDA nor makes a context", "[stand-in]") {
  check_with_driver([] {
    Link link{tcp_backend()};
    hr::Buffer source = link.tx_node.allocate(large, hr::Memory::pinned);
    hr::Buffer destination = link.rx_node.allocate(large, hr::Memory::pinned);
    pass(link, source, destination, 1);
    EXPECT(counters().initialisations == 0);

    EXPECT_CU(DRIVER(cuInit)(0));
    static_cast<void>(link.tx_node.allocate(small, hr::Memory::pinned));
    EXPECT(counters().contexts == 0);
  });
}

TEST_CASE("a pinned pool is registered once, for every device, and unregistered at its end", "[stand-in]") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    hr::Buffer elsewhere = node.allocate(small, hr::Memory::cuda(1));
    const stand_in::Counters before = counters();
    hr::Pool pool{node.allocate(large, hr::Memory::pinned)};
    hr::Buffer lease = pool.acquire(small);
    EXPECT(counters().registrations == before.registrations + 1);
    EXPECT(counters().registered_bytes == before.registered_bytes + large);

    const Stream stream;
    const DeviceMemory batch{small};
    stream.copy(batch.span().data(), lease.bytes().data(), small);
    stream.finish();
    EXPECT(counters().pageable_bytes == before.pageable_bytes);

    destroy(pool);
    destroy(lease);
    EXPECT(counters().registered_bytes == before.registered_bytes);
  });
}

TEST_CASE("memory that another library registered can be adopted, and stays registered", "[stand-in]") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    hr::Buffer memory = node.allocate(large);
    const InContext context{0};
    EXPECT_CU(DRIVER(cuMemHostRegister)(memory.bytes().data(), large, CU_MEMHOSTREGISTER_PORTABLE));
    EXPECT(node.adopt(memory.bytes(), hr::Memory::pinned).size() == large);
    EXPECT(node.adopt(memory.bytes().subspan(100, small), hr::Memory::pinned).size() == small);
    EXPECT_CU(DRIVER(cuMemHostUnregister)(memory.bytes().data()));
  });
}

TEST_CASE("where the driver registers no host memory, pinned and device buffers still work", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    control().abilities.host_registration = false;
    Link link{chosen};
    hr::Buffer device = link.tx_node.allocate(3 * large, gpu);
    hr::Buffer pinned = link.rx_node.allocate(3 * large, hr::Memory::pinned);
    pass(link, device, pinned, 1);
    pass(link, pinned, device, 2);
    EXPECT(counters().registrations == 0);
    EXPECT(fallback_about(link.tx.stats(), "cuda overlap"));
    EXPECT_WORDS(thrown_by([&] { hr::register_with_cuda(pinned); }).text, "NOT_SUPPORTED");
  });
}

}  // namespace
}  // namespace test
