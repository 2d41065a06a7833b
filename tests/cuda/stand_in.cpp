// The stand-in is as strict as the other cases count on.
#include <sys/mman.h>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

void expect_refusal(CUresult got, CUresult wanted) {
  EXPECT(got == wanted);
  counters().last_misuse = "";
}

TEST_CASE("the CPU cannot read the stand-in's memory, which is neither zeroed nor page-aligned",
          "[stand-in]") {
  check_with_driver([] {
    const DeviceMemory memory{small};
    EXPECT(::write(Descriptor{::memfd_create("sink", 0)}.get(), memory.span().data(), 1) < 0 &&
           errno == EFAULT);
    EXPECT(memory.address() % 4096 != 0);
    EXPECT(*control().alias(memory.address(), small) != std::byte{0});
  });
}

TEST_CASE("the stand-in copies late, in order, and reads its source late", "[stand-in]") {
  check_with_driver([] {
    const InContext context{0};
    const Stream stream;
    const DeviceMemory memory{small};
    Bytes source = pattern(small, 1);
    Bytes echo(small);
    for (Bytes* bytes : {&source, &echo}) EXPECT_CU(DRIVER(cuMemHostRegister)(bytes->data(), small, 0));
    CUevent event = nullptr;
    EXPECT_CU(DRIVER(cuEventCreate)(&event, 0));
    stream.copy(memory.span().data(), source.data(), small);
    stream.copy(echo.data(), memory.span().data(), small);
    EXPECT_CU(DRIVER(cuEventRecord)(event, stream.get()));
    EXPECT(DRIVER(cuEventQuery)(event) == CUDA_ERROR_NOT_READY && all_zero(echo));
    fill(source, 2);
    repeat_until([&] { return DRIVER(cuEventQuery)(event) == CUDA_SUCCESS; });
    EXPECT(matches(echo, 2));
  });
}

TEST_CASE("the stand-in refuses what hardware refuses", "[stand-in]") {
  check_with_driver([] {
    const DeviceMemory memory{large};
    CUdeviceptr address = 0;
    expect_refusal(DRIVER(cuMemAlloc)(&address, 1), CUDA_ERROR_INVALID_CONTEXT);

    const InContext context{0};
    int fd = -1;
    const auto dma_buf = DRIVER(cuMemGetHandleForAddressRange);
    expect_refusal(dma_buf(&fd, memory.address() + 512, 4096, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                   CUDA_ERROR_INVALID_VALUE);
    expect_refusal(dma_buf(&fd, memory.address(), 512, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                   CUDA_ERROR_INVALID_VALUE);

    Bytes host(2 * small);
    EXPECT_CU(DRIVER(cuMemHostRegister)(host.data(), small + 1, 0));
    expect_refusal(DRIVER(cuMemHostRegister)(&host[small], small, 0),
                   CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);

    CUipcMemHandle handle{};
    EXPECT_CU(DRIVER(cuIpcGetMemHandle)(&handle, memory.address()));
    expect_refusal(DRIVER(cuIpcOpenMemHandle)(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                   CUDA_ERROR_INVALID_CONTEXT);

    void* function = &address;
    EXPECT_CU(DRIVER(cuGetProcAddress)("cuCtxGetDevice", &function, 13000, 0, nullptr));
    EXPECT(function == nullptr);
    Child{[&](const Line&) { EXPECT(DRIVER(cuMemAlloc)(&address, 1) == CUDA_ERROR_NOT_INITIALIZED); }}.join();
  });
}

TEST_CASE("the stand-in notices a free while an importer has the memory open", "[stand-in]") {
  check_with_driver([] {
    Child importer{[](const Line& owner) {
      CUipcMemHandle handle{};
      owner.hear().copy(static_cast<char*>(handle.reserved), sizeof handle);
      const InContext context{0};
      CUdeviceptr address = 0;
      EXPECT_CU(DRIVER(cuIpcOpenMemHandle)(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
      owner.say("open");
      owner.hear();
    }};
    {
      const InContext context{0};
      const DeviceMemory memory{large};
      CUipcMemHandle handle{};
      EXPECT_CU(DRIVER(cuIpcGetMemHandle)(&handle, memory.address()));
      importer.line().say({static_cast<const char*>(handle.reserved), sizeof handle});
      importer.line().hear();
    }
    EXPECT_WORDS(std::exchange(counters().last_misuse, ""), "importer");
  });
}

}  // namespace
}  // namespace test
