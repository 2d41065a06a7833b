// A libfabric whose only provider poses as EFA, with both its fabrics. It passes operations to the real `tcp`
// provider on loopback, starts and completes them in a random order, and ends the process when the caller
// breaks a rule of EFA's. It shows that those rules are kept, and says nothing of a device's speed or its
// faults.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "fabric/shim/control.hpp"

namespace shim {

// This is EFA's MTU.
inline constexpr std::size_t largest_message = 8928;

Control& control();
std::mutex& mutex();

inline void demand(bool holds, const char* rule) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "the fabric shim was misused: %s\n", rule));
  std::abort();
}

// Each of the shim's objects derives from the structure that the caller sees, whose first member is a `fid`.
template <class Object, class Seen>
Object& own(Seen* seen) {
  return *reinterpret_cast<Object*>(seen);
}

struct Domain : fid_domain {
  fid_domain* real = nullptr;
  fi_info* real_info = nullptr;
  int device = 0;
  bool direct = false;
  bool hmem = false;
  std::size_t children = 0;
};

struct Registration : fid_mr {
  Domain* domain = nullptr;
  fid_mr* real = nullptr;
  std::uintptr_t start = 0;
  std::size_t size = 0;
  // This is where the CPU finds `start`, which differs for device memory.
  std::byte* alias = nullptr;
  std::uint64_t access = 0;
  std::size_t users = 0;
};

// The real provider takes offsets where EFA takes addresses, so a key ends with the low bits of its start.
inline std::uint64_t offset_of(std::uint64_t address, std::uint64_t key) {
  return static_cast<std::uint32_t>(address - key);
}

int open_av(fid_domain* domain, fi_av_attr* attributes, fid_av** av, void* context);
int open_cq(fid_domain* domain, fi_cq_attr* attributes, fid_cq** cq, void* context);
int open_eq(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** eq, void* context);
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context);

}  // namespace shim
