// What a program and the network share. As with hardware, work goes through rings in shared memory, and the
// rest by commands. Each ring has one writer and one reader, so a stopped process holds up nobody.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>

#include "verbs/network/nic.hpp"

namespace soft_verbs {

// These tell a program where the network's socket and its System V shared memory are.
inline constexpr const char* socket_variable = "SOFT_VERBS_SOCKET";
inline constexpr const char* memory_variable = "SOFT_VERBS_MEMORY";

// Names a connection, a protection domain, a queue or a key. None is used twice, and zero names nothing.
using Handle = std::uint32_t;

// A key is a handle followed by a tag of eight bits.
constexpr Handle handle_of_key(std::uint32_t key) { return key >> 8U; }

// The start of the shared memory. The rings follow it.
struct SharedMemory {
  static constexpr std::size_t size = std::size_t{2} << 30U;

  template <class T>
  T* at(std::size_t offset) {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(this) + offset);
  }

  std::uint32_t first_nic_count;
  std::uint32_t nic_count;
  std::array<Nic, 4096> nics;
};

// Its slots follow it, and are a power of two in number.
template <class Slot>
struct alignas(64) Ring {
  Slot& operator[](std::uint64_t index) {
    return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(this + 1) + (index & mask) * stride);
  }

  std::size_t capacity = 0;
  std::size_t mask = 0;
  std::size_t stride = 0;
  std::atomic<std::uint64_t> written{0};
  std::atomic<std::uint64_t> taken{0};
  // In a send queue: a doorbell is on its way. In a receive queue: the queue pair has failed, so a new entry
  // needs a doorbell. In a completion queue: it is armed.
  std::atomic<bool> signal{false};
};

// Its scatter entries follow it, or else its inline bytes.
struct WorkRequest {
  std::span<ibv_sge> entries() { return {reinterpret_cast<ibv_sge*>(this + 1), entry_count}; }
  std::byte* inline_bytes() { return reinterpret_cast<std::byte*>(this + 1); }

  std::uint64_t id = 0;
  std::uint64_t size = 0;
  std::uint64_t address = 0;  // at the peer, or of a window
  std::uint32_t key = 0;      // of the peer's memory, or the new one of a window
  std::uint32_t operand = 0;  // immediate data, the key to invalidate, or the window to bind
  ibv_wr_opcode opcode = IBV_WR_SEND;
  unsigned flags = 0;
  std::uint32_t entry_count = 0;
  std::uint32_t region_key = 0;  // of a bind
  unsigned access = 0;           // of a bind
};

struct Completion {
  enum class Queue : std::uint8_t { send, receive };

  ibv_wc entry{};
  void* queue_pair = nullptr;  // as the program knows it
  Queue queue = Queue::send;
  std::uint64_t index = 0;  // of the request
};

// What a completion channel or a context's `async_fd` delivers. A completion channel ignores the type.
struct Event {
  ibv_event_type type = IBV_EVENT_CQ_ERR;
  Handle subject = 0;
};

namespace command {

struct OpenDevice {
  std::uint32_t nic;
  Handle events;
};
struct Register {
  Handle domain;
  std::uint64_t address;  // in the process
  std::uint64_t iova;
  std::uint64_t size;
  unsigned access;
};
struct AllocateWindow {
  Handle domain;
};
struct CreateCq {
  std::uint32_t entries;
  Handle channel;
};
struct CreateQp {
  Handle domain;
  Handle send_cq;
  Handle receive_cq;
  ibv_qp_cap capacity;
  void* queue_pair;
};
struct ModifyQp {
  Handle queue_pair;
  ibv_qp_attr attributes;
  unsigned mask;
};
struct AllocateDomain {};
struct Destroy {
  Handle object;
};
// This alone has no reply.
struct Doorbell {
  Handle queue_pair;
};
struct AddNics {
  Text<4096> description;
};
struct SetLink {
  std::uint32_t nic;
  Link link;
};
struct BreakRule {
  Text<256> rule;
};
struct TakeBrokenRule {};

}  // namespace command

using Command = std::variant<command::OpenDevice, command::Register, command::AllocateWindow,
                             command::CreateCq, command::CreateQp, command::ModifyQp, command::AllocateDomain,
                             command::Destroy, command::Doorbell, command::AddNics, command::SetLink,
                             command::BreakRule, command::TakeBrokenRule>;
static_assert(std::is_trivially_copyable_v<Command>, "commands cross a socket as bytes");

// A new connection gets one too, with its own handle.
struct Reply {
  int error = 0;
  std::uint32_t value = 0;             // a handle, a key, or the index of a NIC
  std::array<std::size_t, 2> rings{};  // offsets in the shared memory
  Text<256> text{};
};

}  // namespace soft_verbs
