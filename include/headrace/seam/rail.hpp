#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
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
#include "headrace/core/time.hpp"
#include "headrace/memory/segments.hpp"
#include "headrace/seam/name.hpp"
#include "headrace/seam/nic.hpp"

// This file says what a channel asks of a transport. A rail carries two things, each reliably and in order.
// It copies small frames, and it moves the payload of chunks from the sender's memory to the receiver's by
// its own best means. A frame may overtake chunks. All calls are made on the node's thread.
namespace headrace::detail {

/// Every frame starts with this. Only the channel interprets it.
struct FrameHeader {
  std::uint64_t control = 0;
  std::uint64_t word = 0;
};

/// Says where a chunk's payload belongs.
struct ChunkHeader {
  std::uint64_t transfer = 0;
  std::uint64_t offset = 0;
};

/// Addresses the destination of a claimed chunk, from the chunk's start. It is host memory, unless the rail's
/// `device_route` has accepted that device memory.
class ChunkTarget {
 public:
  ChunkTarget() = default;
  ChunkTarget(const Segments& memory, std::uint64_t offset) noexcept : memory_{&memory}, offset_{offset} {}

  explicit operator bool() const noexcept { return memory_ != nullptr; }

  /// Returns the contiguous run that starts at `offset`, of at most `limit` bytes.
  [[nodiscard]] Piece at(std::uint64_t offset, std::uint64_t limit) const noexcept {
    return memory_->at(offset_ + offset, limit);
  }

 private:
  const Segments* memory_ = nullptr;
  std::uint64_t offset_ = 0;
};

/// No rail takes more than this as one chunk.
inline constexpr std::size_t max_chunk = 1 * mib;

/// Says whether a rail can move a piece of device memory by itself.
struct DeviceRoute {
  GpuRoute route = GpuRoute::staged;
  /// The text lives as long as both the piece's memory and the rail do.
  std::string_view reason;
};

/// A frame's body may pass the eager limit by this much, for the channel's own fields.
inline constexpr std::size_t max_frame_overhead = 32;

struct Capabilities {
  /// This identifies the transport on the wire and in stats.
  std::string_view name;
  /// This is the largest payload that is worth sending inside a frame.
  std::size_t eager_limit = 0;
  /// If this is larger, it replaces `eager_limit` for a message that has no other ahead of it. There the
  /// round trip of an announcement costs more than the copies.
  std::size_t idle_eager_limit = 0;
  /// A CPU copies a frame this many times at each end.
  unsigned frame_copies = 1;
  /// The NIC places the payload, and no CPU copies it.
  bool offload = false;
  /// When such a rail attaches, it alone carries the traffic.
  bool exclusive = false;
  /// The node should back its buffers with memory that other processes can map. Its rail is a
  /// `SharedMemoryRail`.
  bool maps_buffers = false;
  /// The rail fails by itself, even while idle, when the peer's process or host has gone.
  bool detects_peer_loss = false;
  /// A channel may open several of its rails to one address, as `TcpOptions::connections` says. It does so by
  /// itself only if the rail is a `SampledRail`.
  bool parallel_connections = false;
  /// This is the version of the transport's own wire format. Ends that differ in it make no rail.
  std::uint8_t version = 1;
};

/// A node passes this to its drivers, and keeps both members alive for them.
struct DriverContext {
  const Options& options;
  Poller& poller;
};

/// Says how to set up one end of a rail. The accepting end goes first and makes an offer.
struct RailParams {
  /// These are the two ends of the set-up socket. The rail joins the same hosts.
  SocketAddress local;
  SocketAddress remote;
  /// This is new for each rail, and only its two ends know it. It tells the peer from a stranger.
  Secret secret{};
  /// At the dialling end, this is what the other end offered.
  std::string offer;
  /// At the dialling end, a TCP connection to `remote` that starts with these bytes is passed to the other
  /// rail's `adopt_socket`.
  std::string preamble;
  /// This names the one of the driver's `nics` that the rail must use. If it is empty, the addresses choose.
  std::string nic{};  // NOLINT(readability-redundant-member-init)
};

/// A rail reports this for `stats`. The counts are of chunk payload only.
struct RailReport {
  std::string detail;
  std::uint64_t bytes_copied = 0;
  std::uint64_t bytes_staged = 0;
  std::vector<Fallback> fallbacks;
};

/// Holds what a rail's transport knows of its output at one moment.
struct PathSample {
  /// The peer's host has acknowledged this many bytes in all.
  std::uint64_t bytes_delivered = 0;
  /// This many more are on the path, or wait for it.
  std::size_t backlog = 0;
  /// They wait because the peer has no room.
  bool receiver_full = false;
  Duration round_trip{};
  Duration least_round_trip{};
};

/// A rail delivers to a sink. The sink may post to the rail from these calls, but never destroys it there.
template <class S>
concept Sink = requires(S sink, FrameHeader frame, ConstBytes body, ChunkHeader chunk, std::size_t size) {
  // A dialling rail that had no `answer` when `dial` returned may have one now.
  sink.on_answer_ready();
  sink.on_up();
  // After this the rail delivers nothing more.
  sink.on_down(Failure{});
  // Returning false leaves the frame, and all behind it, for the next poll.
  { sink.on_frame(frame, body) } -> std::same_as<bool>;
  // The target is valid until the chunk is placed. An empty one leaves the chunk, and all behind it, for the
  // next poll.
  { sink.claim(chunk, size) } -> std::same_as<ChunkTarget>;
  // The oldest claimed chunk is in place.
  sink.on_placed();
  // The oldest posted chunk's source will not be read again.
  sink.on_released();
  // A post that was refused may now succeed.
  sink.on_writable();
  // These hints say whether a chunk may come at all, and whether another will follow the last one claimed.
  { sink.expects_chunks() } -> std::same_as<bool>;
  { sink.expects_next_chunk() } -> std::same_as<bool>;
  // This says whether the peer has polled since the last call, which tells a cut link from an idle peer.
  { sink.peer_has_polled() } -> std::same_as<bool>;
  // This says whether the channel can outlive the rail. If not, the rail should sit out a short outage.
  { sink.can_replace_rail() } -> std::same_as<bool>;
};

/// A rail is one connection. Its destructor closes it. Afterwards nothing writes a claimed destination and,
/// unless it is a `DrainingRail`, nothing that is read from a posted source is delivered. It sees device
/// memory only if it is a `DeviceRail`.
template <class R>
concept Rail = requires(R rail, FrameHeader frame, ConstBytes body, ChunkHeader chunk, Piece source) {
  // This copies the frame. It returns false for back-pressure.
  { rail.post(frame, body) } -> std::same_as<bool>;
  // This takes a prefix of the source as one chunk, and returns its length. Zero is back-pressure.
  { rail.post(chunk, source) } -> std::same_as<std::size_t>;
  { rail.report() } -> std::same_as<RailReport>;
};

// A rail may satisfy any of the next nine concepts too. The channel does without those that it does not, so
// a back end asserts the ones that it means: a mistyped signature would otherwise go unnoticed.

/// The rail can put several pieces of a list in one chunk.
template <class R>
concept GatheringRail = Rail<R> && requires(R rail, const Piece& source) {
  // This adds a prefix of the source to the chunk that was just posted, and returns its length.
  { rail.extend_chunk(source) } -> std::same_as<std::size_t>;
};

/// The rail may be able to move device memory by itself.
template <class R>
concept DeviceRail = Rail<R> && requires(R rail, const Piece& on_device, bool as_source) {
  { rail.device_route(on_device, as_source) } -> std::same_as<DeviceRoute>;
};

/// The rail's peer can map this process's regions. `Capabilities::maps_buffers` promises this.
template <class R>
concept SharedMemoryRail = Rail<R> && requires(R rail, Region& region, std::uint64_t region_id) {
  // This lets the peer import the region, from the next frame on. It returns false if that is impossible.
  { rail.export_region(region) } -> std::same_as<bool>;
  // The result is empty if the peer has freed the region.
  { rail.import_region(region_id) } -> std::same_as<BlockRef>;
  // This lets the peer take a copy of the descriptor, from the next frame on. It returns false for
  // back-pressure.
  { rail.send_descriptor(std::uint64_t{}, Fd{}) } -> std::same_as<bool>;
  // The result is empty if none has come under this key.
  { rail.take_descriptor(std::uint64_t{}) } -> std::same_as<Fd>;
};

/// The rail's accepting end runs on a TCP connection that came to the node's listener.
template <class R>
concept SocketRail = Rail<R> && requires(R rail) { rail.adopt_socket(Fd{}); };

/// The rail's accepting end needs an answer to its offer. That goes the way that the offer came.
template <class R>
concept AnsweringRail = Rail<R> && requires(R rail, const std::string& answer) {
  // The dialling end is asked for up to 1 KiB, after `dial` and `on_answer_ready`. The first answer that is
  // not empty is sent.
  { rail.answer() } -> std::same_as<std::string>;
  // The accepting end gets at most one answer. It throws `Error` to say why there can be no rail.
  rail.take_answer(answer);
};

/// The rail runs on one of the NICs that its driver lists.
template <class R>
concept NicRail = Rail<R> && requires(const R rail) {
  // This gives the NIC's name, as soon as `offer` or `dial` has returned.
  { rail.nic() } -> std::same_as<std::string_view>;
};

/// The rail can tell whether the network holds up its output.
template <class R>
concept SampledRail = Rail<R> && requires(const R rail) {
  // The result is empty if the rail crosses no network, or does not know.
  { rail.sample_path() } -> std::same_as<std::optional<PathSample>>;
};

/// The rail's destructor tries to deliver what is unsent, unless `abandon` has said that this is of no use.
template <class R>
concept LingeringRail = Rail<R> && requires(R rail) {
  { rail.abandon() } noexcept;
};

/// The kernel or a device may go on reading the rail's sources after it has closed.
template <class R>
concept DrainingRail = Rail<R> && requires(R rail, Callback<> on_drained) {
  // This closes the rail, which never calls its sink again. If it still holds sources then, it calls back
  // from the poll in which that ends, and must be kept until that call has returned.
  { rail.close(on_drained) } noexcept;
  { rail.holds_sources() } -> std::same_as<bool>;
};

/// A driver is a transport's state in one node. Its constructor, `offer` and `dial` throw `Error` to say why
/// there can be no rail.
template <class D, class S>
concept Driver = Sink<S> && Rail<typename D::Rail> && std::constructible_from<D, DriverContext> &&
                 requires(D driver, S& sink, const RailParams& params, std::string& offer) {
                   { driver.offer(sink, params, offer) } -> std::same_as<std::unique_ptr<typename D::Rail>>;
                   { driver.dial(sink, params) } -> std::same_as<std::unique_ptr<typename D::Rail>>;
                   // This is the doorbell, which starts all that was posted.
                   driver.flush();
                   // This does a bounded amount of work, and returns true if there was any.
                   { driver.poll() } -> std::same_as<bool>;
                   // This returns true if there is no work, and the poller will wake for the next.
                   { driver.arm() } -> std::same_as<bool>;
                   { driver.describe() } -> std::same_as<std::string>;
                 };

/// The driver's rails take turns within a `WorkBudget`.
template <class D>
concept BudgetedDriver = requires(const D driver) {
  // This says whether the last poll left work for lack of budget.
  { driver.behind() } -> std::same_as<bool>;
};

/// The driver's rails are `NicRail`s. A channel then opens one for each pair of NICs, sends each transfer on
/// those nearest to its memory, and stages the memory of a GPU that is too far from a rail's NIC.
template <class D>
concept NicDriver = NicRail<typename D::Rail> && requires(const D driver) {
  // The node asks once, when it is made.
  { driver.nics() } -> std::same_as<std::vector<Nic>>;
};

/// Only the driver can tell whether a NIC places the payload on this host.
template <class D>
concept OffloadingDriver = requires(const D driver) {
  // This replaces `Capabilities::offload`.
  { driver.offloads() } -> std::same_as<bool>;
};

/// The `Backend` of each type that users name in `Node<...>` satisfies this.
template <class T, class S>
concept Transport = Driver<typename T::template Driver<S>, S> && requires {
  { T::capabilities } -> std::convertible_to<Capabilities>;
};

/// Reads an offer that holds the bytes of a `T`. Throws if it has another size.
template <WireValue T>
T offer_as(const std::string& offer) {
  if (offer.size() != sizeof(T)) throw Error{Errc::protocol_violation, "the peer's offer is malformed"};
  return load<T>(reinterpret_cast<const std::byte*>(offer.data()));
}

inline Failure protocol_error(const std::string& what) {
  return {Errc::protocol_violation, "the peer sent " + what};
}

}  // namespace headrace::detail
