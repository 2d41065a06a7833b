#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/auth.hpp"
#include "headrace/headrace.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/tcp.hpp"

namespace binding {

#ifdef HEADRACE_WITH_RDMA
inline constexpr bool has_rdma = true;
#else
inline constexpr bool has_rdma = false;
#endif

#ifdef HEADRACE_WITH_FABRIC
inline constexpr bool has_fabric = true;
#else
inline constexpr bool has_fabric = false;
#endif

/// The node of headrace_feed.
using Node = headrace::Node<headrace::Shm, headrace::Tcp>;

/// Where a node's peers may be.
enum class Reach : std::uint8_t { host, network };

/// Makes a node for the progress thread of a loader or a worker. It has shared memory, and for the network
/// also TCP, and RDMA where the host has it.
[[nodiscard]] headrace::AnyNode make_node(Reach reach, headrace::Options options);

/// Makes a node that has only "shm", "tcp", "rdma" or "fabric". Throws to say why the host or the build lacks
/// it.
[[nodiscard]] headrace::AnyNode make_node_of(const std::string& transport, const headrace::Options& options);

/// Makes a node that has one or more of those four. It throws only if the build lacks one, or the host all.
[[nodiscard]] headrace::AnyNode make_node_with(const std::vector<std::string>& transports,
                                               const headrace::Options& options);

/// Makes a pool that takes any number of messages, of any size.
[[nodiscard]] headrace::Pool make_message_pool();

inline headrace::Key key_in(const std::optional<std::string>& file) {
  return file ? headrace::read_key(*file) : headrace::Key{};
}

}  // namespace binding
