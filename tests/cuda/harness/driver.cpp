#include "cuda/harness/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <headrace/cuda.hpp>
#include <iostream>

#include "support/device.hpp"
#include "support/expect.hpp"

namespace test {
namespace {

stand_in::Control* loaded_control = nullptr;

void* load_driver() {
  void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Unsupported{std::string{"there is no CUDA driver: "} + ::dlerror()};
  if (void* const symbol = ::dlsym(library, stand_in::control_symbol)) {
    loaded_control = reinterpret_cast<stand_in::Control* (*)()>(symbol)();
  }
  return library;
}

void* driver_library() {
  static void* const library = load_driver();
  return library;
}

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

void upload(hr::Slice to, std::size_t offset, std::span<const std::byte> from) {
  static const auto copy = DRIVER(cuMemcpyHtoD);
  static const auto finish = DRIVER(cuStreamSynchronize);
  const InContext context{to.memory().cuda_device().value()};
  EXPECT_CU(copy(address_of(to.device_data()) + offset, from.data(), from.size()));
  EXPECT_CU(finish(nullptr));
}

void download(hr::ConstSlice from, std::size_t offset, std::span<std::byte> to) {
  static const auto copy = DRIVER(cuMemcpyDtoH);
  const InContext context{from.memory().cuda_device().value()};
  EXPECT_CU(copy(to.data(), address_of(from.device_data()) + offset, to.size()));
}

CUcontext primary_context(int device) {
  static const auto retain = DRIVER(cuDevicePrimaryCtxRetain);
  static const CUresult initialised = DRIVER(cuInit)(0);
  EXPECT_CU(initialised);
  CUcontext context = nullptr;
  EXPECT_CU(retain(&context, device));
  return context;
}

}  // namespace

void* driver_symbol(const char* name) {
  void* const symbol = ::dlsym(driver_library(), name);
  expect(symbol != nullptr, name, __FILE__, __LINE__);
  return symbol;
}

void expect_cu(CUresult result, const char* what, const char* file, int line) {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  DRIVER(cuGetErrorName)(result, &name);
  expect(false, (std::string{what} + " gave " + (name != nullptr ? name : "?")).c_str(), file, line);
}

void prepare_device_access() {
  driver_library();
  device_access = {.upload = &upload, .download = &download};
}

stand_in::Control& control() {
  driver_library();
  if (loaded_control == nullptr) throw Unsupported{"it needs the stand-in driver"};
  return *loaded_control;
}

// NOLINTBEGIN(bugprone-exception-escape): the constructors have shown that the driver is there
InContext::InContext(int device) {
  static const auto push = DRIVER(cuCtxPushCurrent);
  EXPECT_CU(push(primary_context(device)));
}

InContext::~InContext() {
  static const auto pop = DRIVER(cuCtxPopCurrent);
  CUcontext popped = nullptr;
  pop(&popped);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_CU(DRIVER(cuCtxGetCurrent)(&context));
  return context;
}

DeviceMemory::DeviceMemory(std::size_t size) : size_{size} {
  const InContext context{0};
  EXPECT_CU(DRIVER(cuMemAlloc)(&address_, size));
}

DeviceMemory::~DeviceMemory() {
  const InContext context{0};
  DRIVER(cuMemFree)(address_);
}

VirtualMemory::VirtualMemory(std::size_t mappings, bool shareable) : mappings_{mappings} {
  const InContext context{0};
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  if (shareable) properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  EXPECT_CU(
      DRIVER(cuMemGetAllocationGranularity)(&mapping_size_, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT_CU(DRIVER(cuMemAddressReserve)(&address_, span().size(), 0, 0, 0));
  map();
}

VirtualMemory::~VirtualMemory() {
  const InContext context{0};
  unmap();
  DRIVER(cuMemAddressFree)(address_, span().size());
}

Stream::Stream(unsigned flags) {
  const InContext context{0};
  EXPECT_CU(DRIVER(cuStreamCreate)(&stream_, flags));
}

Stream::~Stream() {
  const InContext context{0};
  DRIVER(cuStreamDestroy)(stream_);
}

// NOLINTEND(bugprone-exception-escape)

void VirtualMemory::replace() const {
  const InContext context{0};
  unmap();
  map();
}

void VirtualMemory::map() const {
  for (std::size_t index = 0; index < mappings_; ++index) {
    CUmemGenericAllocationHandle handle = 0;
    EXPECT_CU(DRIVER(cuMemCreate)(&handle, mapping_size_, &properties_, 0));
    EXPECT_CU(DRIVER(cuMemMap)(address_ + index * mapping_size_, mapping_size_, 0, handle, 0));
    EXPECT_CU(DRIVER(cuMemRelease)(handle));
  }
  const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  EXPECT_CU(DRIVER(cuMemSetAccess)(address_, span().size(), &access, 1));
}

void VirtualMemory::unmap() const {
  for (std::size_t index = 0; index < mappings_; ++index)
    DRIVER(cuMemUnmap)(address_ + index * mapping_size_, mapping_size_);
}

void Stream::begin_capture() const {
  const InContext context{0};
  EXPECT_CU(DRIVER(cuStreamBeginCapture)(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

void Stream::end_capture() const {
  const InContext context{0};
  CUgraph graph = nullptr;
  EXPECT_CU(DRIVER(cuStreamEndCapture)(stream_, &graph));
  EXPECT_CU(DRIVER(cuGraphDestroy)(graph));
}

void Stream::copy(void* to, const void* from, std::size_t size) const {
  const InContext context{0};
  EXPECT_CU(DRIVER(cuMemcpyAsync)(address_of(to), address_of(from), size, stream_));
}

void Stream::finish() const {
  const InContext context{0};
  EXPECT_CU(DRIVER(cuStreamSynchronize)(stream_));
}

void Stream::stall() const {
  const InContext context{0};
  control().stall(stream_);
}

void Stream::resume() const {
  const InContext context{0};
  control().resume(stream_);
}

std::string use_cuda_buffers() {
  try {
    prepare_device_access();
    const CUresult started = DRIVER(cuInit)(0);
    if (started != CUDA_SUCCESS)
      return "there is no usable GPU: cuInit gave error " + std::to_string(started);
  } catch (const Unsupported& error) {
    return error.what();
  }
  // A real driver opens descriptors for a context, which a test must not take for a leak.
  const Stream first_use;
  std::array<char, 128> name{};
  EXPECT_CU(DRIVER(cuDeviceGetName)(name.data(), static_cast<int>(name.size()), 0));
  std::cout << "CUDA buffers on: " << name.data() << '\n';
  buffer_memory = hr::Memory::cuda(0);
  ::pthread_atfork(nullptr, nullptr, [] { buffer_memory = hr::Memory::host; });
  return {};
}

bool on_stand_in() { return loaded_control != nullptr; }

std::byte* device_alias(std::uint64_t address, std::size_t size) {
  return on_stand_in() ? loaded_control->alias(address, size) : nullptr;
}

std::uint64_t dma_buf_address(int fd, std::uint64_t offset, std::size_t size) {
  stand_in::DmaBuf contents;
  if (::pread(fd, &contents, sizeof contents, 0) != sizeof contents) return 0;
  return offset <= contents.size && size <= contents.size - offset ? contents.address + offset : 0;
}

std::size_t gpu_flushes() { return on_stand_in() ? counters().flushes : 0; }

std::string driver_misuse() { return on_stand_in() ? counters().last_misuse : ""; }

}  // namespace test
