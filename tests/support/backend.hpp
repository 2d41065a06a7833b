// What the tests need to know about one node type in one configuration.
#pragma once

#include <headrace/headrace.hpp>
#include <string>
#include <vector>

#include "support/bytes.hpp"

namespace test {

// Set once, before the first test.
inline std::size_t shrink = 1;

template <class Node>
hr::AnyNode make_node(const hr::Options& options) {
  return Node{options};
}

// How often a CPU copies a large payload that goes from one node's buffer to another's, when no NIC
// places it.
struct Copies {
  std::size_t at_sender = 0;
  std::size_t at_receiver = 0;
};

struct Backend {
  template <class Node>
  static Backend of() {
    Backend backend;
    backend.factory = &make_node<Node>;
    return backend;
  }

  [[nodiscard]] hr::AnyNode node() const { return factory(options); }
  [[nodiscard]] bool on_device() const { return memory.cuda_device().has_value(); }

  hr::AnyNode (*factory)(const hr::Options&) = nullptr;
  hr::Options options;
  std::string listen = "127.0.0.1:0";
  std::vector<std::string> rails;     // the transport of each rail of a channel
  std::string detail;                 // a word that the first transport's report has
  std::string offloading = "rdma";    // the transport whose payload a NIC places
  hr::Memory memory = buffer_memory;  // of the buffers that the suite allocates
  Copies copies;
  bool stages_raw_spans = false;      // large payloads outside a node's buffers go through the library's
  bool has_runtime = false;           // DPDK's EAL, which has a thread, and descriptors that survive an exec
  bool has_providers = false;         // libfabric's, which call malloc, and whose sockets survive an exec
  bool registers_chunks = false;      // each one, for which the NIC's driver calls malloc
  bool polls_when_idle = false;       // no interrupt tells of a packet, so the node's descriptor ticks
  bool loses_full_frames = false;     // and they are resent only while their sender polls
  int slowdown = 1;                   // stretches every time limit, for emulated machines
  std::size_t shrink = test::shrink;  // divides the counts of the longest tests, likewise
  std::size_t bulk = test::bulk;
  std::string missing;  // why this machine cannot run the back end; empty if it can
};

// The back end under test. Each file in backends/ defines it for its own executable.
Backend backend();

}  // namespace test
