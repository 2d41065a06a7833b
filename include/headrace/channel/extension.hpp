#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "headrace/channel/node.hpp"
#include "headrace/core/address.hpp"

// What the layers above need of a node beyond its public calls. They reach the channel's internals in no
// other way. None of these calls polls or blocks. All are for the node's thread, and take handles that are
// not empty. They are defined in channel/calls.hpp.
namespace headrace::detail {

class MessageSplitter;
class Tracer;
struct Dialling;
struct Hello;
struct ListenAddresses;

/// The result of a request that is done.
Result take_result(Request& request);

/// Whether the handshake has succeeded, whatever has happened since.
bool has_opened(const Channel& channel) noexcept;

/// Why the channel has ended, or success while it has not.
std::error_code error_of(const Channel& channel) noexcept;

/// What the dialling end has learned of the address. It is `direct` once the channel has ended.
AddressKind address_kind(const Channel& channel) noexcept;

/// A channel whose handshake is over, if one is waiting.
std::optional<Channel> accept_pending(Listener& listener);

/// Whether `accept_pending` would give one.
bool has_pending(const Listener& listener) noexcept;

/// These do as `listen` and `connect`, with host names that have been looked up. A listener may have no
/// address.
Listener listen_at(AnyNode& node, const ListenAddresses& addresses);
Channel dial(AnyNode& node, Dialling dialling);

/// Offers each new connection to `route`, once its hello has been read. That gives true if it has taken the
/// socket, which another node's listener can then adopt.
void route_connections(Listener& listener, std::function<bool(const Hello&, Fd&)> route) noexcept;
void adopt_connection(Listener& listener, const Hello& hello, Fd socket);

/// Adds to the text of the `terms` of the node's channels. Those that have opened then keep the peer's text.
void offer_features(AnyNode& node, std::string features);
const std::string& peers_features(const Channel& channel) noexcept;

/// The splitter must outlive the channel.
void split_messages_by(Channel& channel, MessageSplitter& splitter) noexcept;

/// Has this channel behave as with `Options::wait_at_max_announcements`.
void wait_at_max_announcements(Channel& channel) noexcept;

/// Does to receives what `close` does, for a close that has to wait. Sends and writes are still taken.
void stop_receiving(Channel& channel);

/// Ends the channel at once, unless it has ended.
void abort_channel(Channel& channel, const Failure& why) noexcept;

/// The same as `Listener::stats`, without the copy.
const ListenerStats& stats_of(const Listener& listener) noexcept;

/// Throws what `connect` would for these addresses. It blocks if one of them is a host name.
void check_addresses(std::string_view addresses);

/// Whether the node's buffers are backed by memory that other processes can map.
bool maps_buffers(const AnyNode& node);

/// Whether the peer can map this node's buffers.
bool shares_memory(const Channel& channel) noexcept;

/// Lets the peer import the region, from the next message on. False if it cannot.
bool export_region(Channel& channel, Region& region);

/// Maps a region that the peer exported. It is read-only unless its `peer_access` says otherwise, and stays
/// valid whatever becomes of the peer. It is empty if the peer has freed the region.
BlockRef import_region(Channel& channel, std::uint64_t region);

/// Why a request with this list would fail before the peer hears of it, if it would. Any thread may ask.
inline std::optional<ListFault> check_list(const PieceList& list, WindowToken window, bool reads) noexcept {
  return Internals::of(list) ? Internals::of(list)->check(window.size(), reads) : std::nullopt;
}

/// A range of the bytes of a list that has passed `check_list`. Any thread may ask.
PieceList part_of(const PieceList& list, std::uint64_t first_byte, std::uint64_t length);

/// The list that moves `memory` to or from a window, from `offset` on. Any thread may ask.
PieceList list_at(const Source& memory, std::uint64_t offset);

/// A token for a new window of this size. Any thread may ask.
WindowToken make_token(std::uint64_t size);

/// These do as `expose`, under a token that the same memory may have on other nodes too.
Window expose_as(AnyNode& node, const Source& memory, Access access, Exposure exposure, WindowToken token);
Window expose_as(Channel& channel, const Source& memory, Access access, Exposure exposure, WindowToken token);

/// Refuses new reads and writes, and tells whether any may still be running. If none can, `revoke` does not
/// wait.
bool close_window(Window& window) noexcept;

/// Null unless the node is traced. The node flushes it before each sleep, and at least every 100 ms of
/// polling.
std::shared_ptr<Tracer> tracer_of(const AnyNode& node);

}  // namespace headrace::detail
