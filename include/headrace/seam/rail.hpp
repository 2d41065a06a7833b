#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/address.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/random.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/stats.hpp"
#include "headrace/memory/segments.hpp"
#include "headrace/seam/name.hpp"

// What a channel asks of a transport. A rail carries two things, each reliably and in order: small
// frames, which it copies, and chunks, whose payload it moves from the sender's memory to the receiver's
// by its own best means. A frame may overtake chunks. All calls are on the node's thread.
namespace headrace::detail {

/// The fixed start of a frame. Only the channel reads it.
struct FrameHeader {
  std::uint64_t control = 0;
  std::uint64_t word = 0;
};

/// Where a chunk's payload belongs.
struct ChunkHeader {
  std::uint64_t transfer = 0;
  std::uint64_t offset = 0;
};

/// Where a claimed chunk's payload goes, addressed from the chunk's start. It is host memory, unless the
/// rail has said that it reaches that device memory.
class ChunkTarget {
 public:
  ChunkTarget() = default;
  ChunkTarget(const Segments& memory, std::uint64_t offset) noexcept : memory_{&memory}, offset_{offset} {}

  explicit operator bool() const noexcept { return memory_ != nullptr; }

  /// The contiguous run that starts at `offset`, of at most `limit` bytes.
  [[nodiscard]] Piece at(std::uint64_t offset, std::uint64_t limit) const noexcept {
    return memory_->at(offset_ + offset, limit);
  }

 private:
  const Segments* memory_ = nullptr;
  std::uint64_t offset_ = 0;
};

/// No rail takes more than this as one chunk.
inline constexpr std::size_t max_chunk = 1 * mib;

/// Whether a rail can move a piece of device memory by itself.
struct DeviceRoute {
  GpuRoute route = GpuRoute::staged;
  /// Valid while the piece's memory and the rail are.
  std::string_view reason;
};

/// A frame's body may pass the eager limit by this much, for the channel's own fields.
inline constexpr std::size_t frame_slack = 32;

struct Capabilities {
  /// Identifies the transport on the wire and in stats.
  std::string_view name;
  /// The largest payload worth sending inside a frame.
  std::size_t eager_limit = 0;
  /// If it is more: the same for a message that has no other ahead of it, where the round trip of an
  /// announcement costs more than the copies.
  std::size_t lone_eager_limit = 0;
  /// How many times a CPU copies a frame at each end.
  unsigned frame_copies = 1;
  /// The NIC places the payload, and no CPU copies it.
  bool offload = false;
  /// When such a rail attaches, it alone carries the traffic.
  bool exclusive = false;
  /// The node should back its buffers with memory that other processes can map. Its rail is a
  /// `SharedMemoryRail`.
  bool maps_buffers = false;
};

/// What a node lends to its drivers.
struct DriverContext {
  const Options& options;
  Poller& poller;
};

/// How to set up one end of a rail. The accepting end goes first and makes an offer.
struct RailParams {
  /// The two ends of the set-up socket. The rail goes to the same hosts.
  SocketAddress local;
  SocketAddress remote;
  /// New for each rail, and known to the two ends alone: it tells the right caller from a stranger.
  Secret secret{};
  /// Dialling end: what the other end offered.
  std::string offer;
  /// Dialling end: a TCP connection to `remote` that starts with these bytes goes to the other rail's
  /// `adopt_socket`.
  std::string preamble;
};

/// A rail's own account, for `stats`. The copy counts are of chunk payload.
struct RailReport {
  std::string detail;
  std::uint64_t bytes_copied = 0;
  std::uint64_t bytes_staged = 0;
  std::vector<Fallback> fallbacks;
};

/// Where a rail delivers. It may post to the rail from these calls, but never destroys it there.
template <class S>
concept Sink = requires(S sink, FrameHeader head, ConstBytes body, ChunkHeader place, std::size_t size) {
  sink.on_up();
  // After this the rail delivers nothing more.
  sink.on_down(Failure{});
  // False leaves the frame, and all behind it, for the next poll.
  { sink.on_frame(head, body) } -> std::same_as<bool>;
  // Valid until the chunk is placed. Empty leaves the chunk, and all behind it, for the next poll.
  { sink.claim(place, size) } -> std::same_as<ChunkTarget>;
  // The oldest claimed chunk is in place.
  sink.on_placed();
  // The oldest posted chunk's source will not be read again.
  sink.on_released();
  // A post that was refused may now succeed.
  sink.on_writable();
  // Hints: a chunk may come at all; another will follow the one that was claimed last.
  { sink.expects_chunks() } -> std::same_as<bool>;
  { sink.expects_more() } -> std::same_as<bool>;
  // Whether the peer has polled since the last call. It tells a cut link from a peer that is away.
  { sink.peer_has_polled() } -> std::same_as<bool>;
};

/// One connection. Its destructor closes and drains it: afterwards nothing writes a claimed destination,
/// and nothing read from a posted source is delivered. It sees device memory only if it is a `DeviceRail`.
template <class R>
concept Rail = requires(R rail, FrameHeader head, ConstBytes body, ChunkHeader place, Piece source) {
  // False is back-pressure.
  { rail.post(head, body) } -> std::same_as<bool>;
  // Takes a prefix of the source as one chunk, and gives its length. Zero is back-pressure.
  { rail.post(place, source) } -> std::same_as<std::size_t>;
  { rail.report() } -> std::same_as<RailReport>;
};

// A rail may satisfy any of the next five concepts too. The channel does without those that it does not, so a
// back end asserts the ones that it means: a mistyped signature would otherwise go unnoticed.

/// It can put several pieces of a list in one chunk.
template <class R>
concept GatheringRail = Rail<R> && requires(R rail, const Piece& source) {
  // Adds a prefix of the source to the chunk that was just posted, and gives its length.
  { rail.extend_chunk(source) } -> std::same_as<std::size_t>;
};

/// It may be able to move device memory by itself.
template <class R>
concept DeviceRail = Rail<R> && requires(R rail, const Piece& on_device, bool as_source) {
  { rail.device_route(on_device, as_source) } -> std::same_as<DeviceRoute>;
};

/// Its peer can map this process's regions. `Capabilities::maps_buffers` promises this.
template <class R>
concept SharedMemoryRail = Rail<R> && requires(R rail, Region& region, std::uint64_t region_id) {
  // Lets the peer import the region, from the next frame on. False if it cannot.
  { rail.export_region(region) } -> std::same_as<bool>;
  // Empty if the peer has freed the region.
  { rail.import_region(region_id) } -> std::same_as<BlockRef>;
};

/// Its accepting end runs on a TCP connection that came to the node's listener.
template <class R>
concept SocketRail = Rail<R> && requires(R rail) { rail.adopt_socket(Fd{}); };

/// Its destructor tries to deliver what is unsent, unless it has been told that this is of no use.
template <class R>
concept LingeringRail = Rail<R> && requires(R rail) {
  { rail.abandon() } noexcept;
};

/// A transport's state in one node. Its constructor, `offer` and `dial` throw `Error` to say why not.
template <class D, class S>
concept Driver = Sink<S> && Rail<typename D::Rail> && std::constructible_from<D, DriverContext> &&
                 requires(D driver, S& sink, const RailParams& plan, std::string& offer) {
                   { driver.offer(sink, plan, offer) } -> std::same_as<std::unique_ptr<typename D::Rail>>;
                   { driver.dial(sink, plan) } -> std::same_as<std::unique_ptr<typename D::Rail>>;
                   // The doorbell: starts all that was posted.
                   driver.flush();
                   // Bounded work. True if there was any.
                   { driver.poll() } -> std::same_as<bool>;
                   // True if it has no work, and the poller will wake for the next.
                   { driver.arm() } -> std::same_as<bool>;
                   { driver.describe() } -> std::same_as<std::string>;
                 };

/// The `Backend` of a type that users name in `Node<...>`.
template <class T, class S>
concept Transport = Driver<typename T::template Driver<S>, S> && requires {
  { T::capabilities } -> std::convertible_to<Capabilities>;
};

/// Reads an offer that is a `T` as it is. Throws.
template <WireValue T>
T offer_as(const std::string& offer) {
  if (offer.size() != sizeof(T)) throw Error{Errc::protocol_violation, "the peer's offer is malformed"};
  return load<T>(reinterpret_cast<const std::byte*>(offer.data()));
}

inline Failure bad_record(const std::string& what) {
  return {Errc::protocol_violation, "the peer sent " + what};
}

}  // namespace headrace::detail
