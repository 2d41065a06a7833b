#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/channel/engine/any_driver.hpp"
#include "headrace/channel/engine/op.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// The channel's side of one rail, and the sink that the rail delivers into. The sink's calls are
/// defined with `Link`, to which they pass things on.
class Lane {
 public:
  enum class State : std::uint8_t {
    connecting,
    /// This end is connected.
    up,
    /// Both ends are, and have agreed to use it.
    in_service,
    down,
  };

  /// A part of an op's payload.
  struct Chunk {
    Op* op = nullptr;
    std::uint64_t offset = 0;
    std::size_t length = 0;
  };

  Lane(Link& owner, const Capabilities& of_transport, std::uint32_t number, std::size_t on_path)
      : link{owner}, capabilities{of_transport}, serial{number}, path{on_path} {}

  void on_up();
  void on_down(Failure why);
  bool on_frame(FrameHead head, ConstBytes body);
  const Segments* claim(ChunkPlace place, std::size_t length);
  void on_placed();
  void on_released();
  void on_room();
  [[nodiscard]] bool expects_chunks() const noexcept;
[[nodiscard]] bool expects_more() noexcept;

  /// After this, the rail touches no op's memory.
  void close() noexcept {
    if (rail) final_report = rail->report();
    rail.reset();
    state = State::down;
  }

  Link& link;
  const Capabilities capabilities;
  /// Both ends know the rail by this.
  const std::uint32_t serial;
  const std::size_t path;
  std::string address;
  State state = State::connecting;
  bool peer_up = false;
  /// Whether the peer has been told that the rail is up.
  bool told = false;
  bool served = false;
  Failure failure;
  Fifo<Chunk> posted;
  Fifo<Chunk> claimed;
  std::uint64_t frame_bytes_sent = 0;
  std::uint64_t frame_bytes_received = 0;
  std::uint64_t chunk_bytes_sent = 0;
  std::uint64_t chunk_bytes_received = 0;
  RailReport final_report;
  std::unique_ptr<AnyRail> rail;
};

}  // namespace headrace::detail
