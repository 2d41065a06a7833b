// The tests' own way to the driver, real or stand-in, as another library in the process would have it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

#include "cuda/driver/control.hpp"
#include "cuda/harness/optional.hpp"

// A function of the driver's, by the name and prototype that cuda.h gives it. The first use loads the driver.
#define DRIVER(call) ::test::driver_call<decltype(call)>(DRIVER_NAME(call))
#define DRIVER_NAME(call) #call

#define EXPECT_CU(...) ::test::expect_cu(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)

namespace test {

void* driver_symbol(const char* name);

template <class Function>
Function* driver_call(const char* name) {
  return reinterpret_cast<Function*>(driver_symbol(name));
}

void expect_cu(CUresult result, const char* what, const char* file, int line);

// These load the driver, but do not initialise it.
void prepare_device_access();
stand_in::Control& control();  // throws Unsupported on a real driver
inline stand_in::Counters& counters() { return control().counters; }

// Makes a device's primary context current for a while.
class InContext {
 public:
  explicit InContext(int device);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();
};

CUcontext current_context();

// Memory of the first device, from an allocator that is not the library's.
class DeviceMemory {
 public:
  explicit DeviceMemory(std::size_t size);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] std::span<std::byte> span() const { return {reinterpret_cast<std::byte*>(address_), size_}; }

 private:
  CUdeviceptr address_ = 0;
  std::size_t size_;
};

// Virtual memory of the first device, in several mappings, as PyTorch's expandable segments are.
class VirtualMemory {
 public:
  // With `shareable`, it can be exported as file descriptors.
  VirtualMemory(std::size_t mappings, bool shareable);
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  [[nodiscard]] std::span<std::byte> span() const {
    return {reinterpret_cast<std::byte*>(address_), mappings_ * mapping_size_};
  }

  // Frees the memory, and puts new memory at the same addresses.
  void replace() const;

 private:
  void map() const;
  void unmap() const;

  CUmemAllocationProp properties_{};
  CUdeviceptr address_ = 0;
  std::size_t mappings_;
  std::size_t mapping_size_ = 0;
};

// A consumer's stream, on the first device.
class Stream {
 public:
  explicit Stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] CUstream get() const { return stream_; }

  void copy(void* to, const void* from, std::size_t size) const;
  void finish() const;

  // The capture is in the global mode, and its end fails the test if anything has spoiled it.
  void begin_capture() const;
  void end_capture() const;

  // A slow kernel, on the stand-in.
  void stall() const;
  void resume() const;

 private:
  CUstream stream_ = nullptr;
};

}  // namespace test
