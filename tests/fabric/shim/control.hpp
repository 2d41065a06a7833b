// What tests may change in the shim and read from it, while no other thread is inside it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shim {

struct Control {
  // These are read when a node is made.
  int devices = 1;
  bool has_direct_fabric = true;
  bool has_hmem = true;

  std::size_t largest_read = std::size_t{1} << 30U;
  std::size_t largest_registration = SIZE_MAX;
  // Every other post of any kind finds the queue full.
  bool crowded = false;
  // The sends of this device complete, and go nowhere.
  int mute_device = -1;
  // The sends of this device complete with an error.
  int broken_device = -1;
  // The next event queue of this device to be read reports an error, and this is reset.
  int faulty_device = -1;
  // Each message passes through this before it is sent.
  void (*tamper)(std::byte* message, std::size_t size) = nullptr;

  // These find the stand-in GPU's memory, as tests/cuda/harness/optional.hpp says.
  std::byte* (*device_alias)(std::uint64_t address, std::size_t size) = nullptr;
  std::uint64_t (*dma_buf_address)(int fd, std::uint64_t offset, std::size_t size) = nullptr;

  // These count since the process began.
  std::size_t registrations = 0;
  std::size_t reordered_completions = 0;
  // This many registrations let a peer read now.
  std::size_t readable_registrations = 0;
};

// The name, for dlsym, of a function that gives a `Control*`. The real library has none.
inline constexpr const char* control_symbol = "fabric_shim_control";

}  // namespace shim
