#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/list.hpp"
#include "headrace/seam/poll_set.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/chunk_placer.hpp"
#include "headrace/transport/shm/connector.hpp"
#include "headrace/transport/shm/regions.hpp"
#include "headrace/transport/shm/ring.hpp"

namespace headrace::detail::shm {

/// A smaller buffer has no memfd, so announcing it would save no copy.
inline constexpr std::size_t eager_limit = Region::min_shared_size - 1;

template <class Sink>
class Driver;

struct InDoorbellList;
struct InExporterList;

/// Has one ring in each direction. A chunk in a node's buffer is only described there: the receiver maps the
/// buffer read-only and makes the one copy. Any other chunk is staged through the ring.
template <class Sink>
class Rail : public PollSetEntry, public Hook<InDoorbellList>, public Hook<InExporterList> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink, const Secret& secret)
      : driver_{driver},
        sink_{sink},
        connector_{driver.poller_, secret, Callback<>::to<&Rail::on_connector_done>(this)} {
    driver_.poll_set_.on_rail_created();
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    driver_.poll_set_.on_rail_destroyed();
    if (!connector_.own_segment()) return;
    writer_.close_batch();
    // The peer checks this after each copy, so what the caller writes to a source later is not delivered.
    store_shared(own_segment() + segment::revoked, 1);
    full_fence();
  }

  Connector& connector() noexcept { return connector_; }

  bool post(FrameHeader header, ConstBytes body) {
    return writer_.add_to_batch(header, body) || post_unbatched(header, body);
  }

  std::size_t post(ChunkHeader header, Piece source) {
    if (!make_room(sizeof(MappedChunk))) return 0;
    const bool worth_mapping = source.size >= min_mapped_chunk || header.offset >= max_staged_prefix;
    if (Region* const region = source.region(); worth_mapping && try_export(region)) {
      source.size = std::min(source.size, max_chunk);
      const auto offset = static_cast<std::uint64_t>(source.data - region->bytes().data());
      write(RecordKind::mapped_chunk, header, bytes_of(MappedChunk{region->id(), offset, source.size}));
      release_positions_.push(writer_.position());
    } else {
      // A reader that keeps up would otherwise hold this thread for the whole of a message.
      if (burst_staged_bytes_ >= ring_size) {
        post_refused_ = true;
        return 0;
      }
      source.size = std::min(source.size, max_payload);
      if (!post_long(RecordKind::staged_chunk, header, {source.data, source.size}, false)) return 0;
      staged_bytes_ += source.size;
      burst_staged_bytes_ += source.size;
      release_positions_.push(0);
    }
    driver_.poll_set_.activate(*this);
    return source.size;
  }

  bool export_region(Region& region) {
    driver_.poll_set_.activate(*this);
    return try_export(&region);
  }

  BlockRef import_region(std::uint64_t region_id) {
    const PeerRegion* const region = find_imported(region_id);
    return BlockRef{region != nullptr ? region->block() : nullptr};
  }

  bool send_descriptor(std::uint64_t key, const Fd& file) {
    return send_with_fd(connector_.socket(), SocketMessage{SocketMessage::Kind::descriptor, {key, 0}},
                        file.get());
  }

  /// The descriptor was sent before any frame that names it was written.
  Fd take_descriptor(std::uint64_t key) {
    for (std::size_t count = 0; count < max_exported_regions && !descriptors_.contains(key); ++count) {
      if (!read_socket()) break;
    }
    auto taken = descriptors_.extract(key);
    return taken ? std::move(taken.mapped()) : Fd{};
  }

  [[nodiscard]] RailReport report() const {
    RailReport report{"sealed memfd", staged_bytes_ + mapped_bytes_, staged_bytes_, {}};
    if (const char* const why = exported_.last_refusal())
      report.fallbacks.push_back({"shm single copy", std::string{"a source was staged, because "} + why});
    if (imported_.any_unmapped())
      report.fallbacks.push_back({"shm mapping",
                                  "a peer's buffer is read by system calls, because `ulimit -v` or "
                                  "vm.max_map_count left too little room to map it"});
    return report;
  }

 private:
  friend Driver<Sink>;
  friend PollSet<Rail>;

  enum class State : std::uint8_t {
    connecting,
    open,
    /// The peer's socket has closed. The rail goes down once what the peer left in its ring is delivered.
    peer_closed,
    down,
  };

  static constexpr std::size_t min_long_frame = kib;
  /// Staging a shorter chunk lets its send end sooner. That no longer pays this far into a list.
  static constexpr std::size_t min_mapped_chunk = 2 * kib;
  static constexpr std::size_t max_staged_prefix = 32 * kib;
  /// Prefetching more of a record than this slows its writer.
  static constexpr std::size_t max_prefetch = 8 * cache_line;
  /// A socket holds about this many. Any more that come ahead of their frames are closed.
  static constexpr std::size_t max_descriptors = 300;
  static constexpr std::size_t bytes_per_poll = 256 * kib;

  void enter(State next) noexcept {
    HEADRACE_ASSERT((state_ == State::connecting && next == State::open) ||
                        (state_ == State::open && next == State::peer_closed) ||
                        (state_ != State::down && next == State::down),
                    "a Shm rail opens once, loses its peer only while it is open, and goes down once");
    state_ = next;
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ == State::down; }
  [[nodiscard]] std::byte* own_segment() const noexcept { return connector_.own_segment().data(); }
  [[nodiscard]] const std::byte* peer_segment() const noexcept { return connector_.peer_segment().data(); }

  void on_connector_done() {
    if (connector_.failure()) return fail(connector_.failure());
    try {
      watch_.set(connector_.socket().get(), EPOLLIN);
    } catch (const Error& error) {
      return fail(Failure{error});
    }
    writer_ = {own_segment() + segment::ring, peer_segment() + segment::consumed};
    reader_ = {peer_segment() + segment::ring, own_segment() + segment::consumed};
    enter(State::open);
    driver_.poll_set_.activate(*this);
    sink_.on_up();
  }

  [[gnu::noinline]] void fail(Failure failure) {
    if (is_down()) return;
    enter(State::down);
    watch_.stop();
    sink_.on_down(std::move(failure));
  }

  [[gnu::noinline]] void fail_as_closed() { fail({Errc::peer_lost, "the connection was closed"}); }

  /// The first two frames after a doorbell are published at once, since they may be all that there is.
  [[gnu::flatten, gnu::noinline]] bool post_unbatched(FrameHeader header, ConstBytes body) {
    ++burst_records_;
    if (burst_records_ > 2 || !writer_.write_line(header, body)) return post_slow_path(header, body);
    driver_.schedule_doorbell(*this);
    return true;
  }

  [[gnu::flatten, gnu::noinline]] bool post_slow_path(FrameHeader header, ConstBytes body) {
    if (burst_records_ > 2 && body.size() <= max_batched_body) {
      writer_.close_batch();
      if (writer_.fits(max_batch)) {
        writer_.open_batch();
        driver_.schedule_doorbell(*this);
        return writer_.add_to_batch(header, body);
      }
    }
    if (body.size() >= min_long_frame)
      return post_long(RecordKind::long_frame, header, body, burst_records_ == 1);
    if (!make_room(body.size())) return false;
    write(RecordKind::frame, header, body);
    return true;
  }

  template <class Header>
  bool post_long(RecordKind kind, const Header& header, ConstBytes payload, bool lone) noexcept {
    if (!make_room(first_line_body + payload.size())) return false;
    writer_.write_long(kind, header, payload, lone);
    driver_.schedule_doorbell(*this);
    return true;
  }

  void end_burst() noexcept {
    writer_.close_batch();
    burst_records_ = 0;
    burst_staged_bytes_ = 0;
  }

  /// Closes any batch, and returns whether a body of this size fits. If not, `on_writable` will follow.
  bool make_room(std::size_t body_size) noexcept {
    writer_.close_batch();
    if (writer_.fits(body_size)) [[likely]] {
      return true;
    }
    post_refused_ = true;
    driver_.poll_set_.activate(*this);
    return false;
  }

  template <class Header>
  void write(RecordKind kind, const Header& header, ConstBytes body) noexcept {
    writer_.write(kind, header, body);
    driver_.schedule_doorbell(*this);
  }

  bool try_export(Region* region) {
    if (!exported_.add(region, connector_.socket())) return false;
    if (!Hook<InExporterList>::linked()) driver_.exporters_.push_back(*this);
    return true;
  }

  /// Wakes the peer if it sleeps; with `for_room`, only if it waits for its ring to be read. The caller must
  /// put a fence between what it wrote and this call.
  void ring_doorbell(bool for_room) noexcept {
    const std::uint64_t peer_sleep = load_shared(peer_segment() + segment::sleeping);
    if (peer_sleep == last_woken_sleep_ || (for_room && peer_sleep % 2 == 0)) return;
    last_woken_sleep_ = peer_sleep;
    send_with_fd(connector_.socket(), SocketMessage{});
  }

  [[nodiscard]] bool awaits_reader() const noexcept { return post_refused_ || !release_positions_.empty(); }

  /// Asks the peer for a doorbell. Returns false if there is work already.
  bool arm() {
    if (is_down()) return true;
    if (exported_.any_freed() && progress_sends()) return false;
    sleep_count_ += 2;
    store_shared(own_segment() + segment::sleeping, sleep_count_ + (awaits_reader() ? 1 : 0));
    full_fence();
    if (reader_.ready() || state_ == State::peer_closed) return false;
    return !awaits_reader() || !progress_sends();
  }

  bool poll() {
    // This is read before the ring, since a peer that has closed may have taken chunks or left records.
    const bool peer_had_closed = state_ == State::peer_closed;
    reader_.prefetch(prefetch_size_);
    bool worked = reader_.ready() && !is_down();
    if (worked) {
      const bool handled = was_idle_ && read_line();
      if (!handled) read_records();
    }
    was_idle_ = !worked;
    if (awaits_reader() || exported_.any_freed()) worked |= progress_sends();
    if (peer_had_closed && !worked && !is_down()) [[unlikely]] {
      fail_as_closed();
      return true;
    }
    return worked;
  }

  /// Acts on how far the peer has read, and tells it of freed regions. Returns whether there was work.
  [[gnu::noinline]] bool progress_sends() {
    if (is_down()) return false;
    bool worked = false;
    const std::uint64_t consumed = writer_.refresh_consumed();
    while (!release_positions_.empty() && release_positions_.front() <= consumed) {
      release_positions_.pop();
      sink_.on_released();
      worked = true;
    }
    if (post_refused_ && make_room(max_body)) {
      post_refused_ = false;
      worked = true;
      sink_.on_writable();
    }
    // The peer's mapping would keep a freed buffer's pages.
    exported_.remove_freed([&](std::uint64_t region_id) {
      if (!make_room(0)) return false;
      write(RecordKind::unmap, ChunkHeader{region_id, 0}, {});
      worked = true;
      return true;
    });
    return worked;
  }

  /// A short frame that comes after a pause is most likely answered at once, so the line for the answer is
  /// fetched meanwhile. Returning false leaves the record to `read_records`.
  bool read_line() {
    const RingReader::Record record = reader_.peek_line();
    if (record.kind == RecordKind::none || reader_.should_publish()) return false;
    writer_.prefetch();
    if (sink_.on_frame(load_once<FrameHeader>(record.header), record.body)) reader_.pop(record);
    prefetch_size_ = 0;
    return true;
  }

  [[gnu::flatten, gnu::noinline]] void read_records() {
    bool sender_awaits_release = false;
    std::size_t bytes = 0;
    for (auto record = reader_.peek(); record.kind != RecordKind::none; record = reader_.peek()) {
      if (mapped_unconfirmed_ != 0 && record.kind != RecordKind::mapped_chunk && !confirm_mapped()) return;
      const std::uint64_t mapped_before = mapped_bytes_;
      if (!deliver(record)) break;
      reader_.pop(record);
      sender_awaits_release |= record.kind == RecordKind::mapped_chunk;
      bytes += record_size(record.body.size()) + (mapped_bytes_ - mapped_before);
      // A record that comes after a pause is awaited, and looking for another would cost a cache miss.
      if (was_idle_ || bytes >= bytes_per_poll || reader_.should_publish()) break;
    }
    if (mapped_unconfirmed_ != 0 && !confirm_mapped()) return;
    driver_.poll_set_.on_copied(bytes);
    prefetch_size_ = was_idle_ && bytes <= max_prefetch ? bytes : 0;
    if (sender_awaits_release || reader_.should_publish()) {
      reader_.publish();
      full_fence();
      ring_doorbell(true);
    }
  }

  /// Returns false if the record must stay in the ring, because the sink left it or the rail has failed.
  bool deliver(const RingReader::Record& record) {
    if (record.kind != RecordKind::frame) return deliver_slow_path(record);
    return sink_.on_frame(load_once<FrameHeader>(record.header), record.body);
  }

  [[gnu::noinline]] bool deliver_slow_path(const RingReader::Record& record) {
    const auto& [kind, header, body] = record;
    if (kind == RecordKind::batch) return deliver_batch(body);
    if (kind == RecordKind::padding) return true;
    if (kind == RecordKind::long_frame && body.size() >= first_line_body)
      return sink_.on_frame(load_once<FrameHeader>(header), body.subspan(first_line_body));
    if (kind == RecordKind::staged_chunk && body.size() >= first_line_body)
      return deliver_staged(load_once<ChunkHeader>(header), body.subspan(first_line_body));
    if (kind == RecordKind::mapped_chunk && body.size() == sizeof(MappedChunk))
      return deliver_mapped(load_once<ChunkHeader>(header), load_once<MappedChunk>(body.data()));
    if (kind == RecordKind::unmap) {
      imported_.remove(load<ChunkHeader>(header).transfer);
      return true;
    }
    fail(protocol_error("a malformed record"));
    return false;
  }

  bool deliver_batch(ConstBytes body) {
    if (first_line_body + batch_delivered_ <= body.size()) {
      const ConstBytes rest = body.subspan(first_line_body + batch_delivered_);
      const UnpackResult frames = unpack_frames(rest, max_body, sink_);
      batch_delivered_ = frames.refused ? batch_delivered_ + frames.bytes : 0;
      if (frames.refused || frames.bytes == rest.size()) return !frames.refused;
    }
    fail(protocol_error("a malformed batch"));
    return false;
  }

  bool deliver_staged(ChunkHeader header, ConstBytes payload) {
    const ChunkTarget target = sink_.claim(header, payload.size());
    if (!target) return false;
    placer_.copy(target, header.offset, payload);
    placer_.finish();
    staged_bytes_ += payload.size();
    sink_.on_placed();
    return true;
  }

  /// Starts the copy. The chunks of one poll share a call of `confirm_mapped`, whose fence would otherwise
  /// take as long as a short piece's copy.
  bool deliver_mapped(ChunkHeader header, const MappedChunk& chunk) {
    const PeerRegion* const region = find_imported(chunk.region_id);
    if (region == nullptr || chunk.offset > region->size() ||
        chunk.length > std::min(region->size() - chunk.offset, max_chunk)) {
      fail(protocol_error("a chunk outside its buffer"));
      return false;
    }
    if (is_down()) return false;
    const ChunkTarget target = sink_.claim(header, chunk.length);
    if (!target) return false;
    if (const Block* const block = region->block()) {
      placer_.copy(target, header.offset, block->bytes.subspan(chunk.offset, chunk.length));
    } else if (!ChunkPlacer::read(target, *region, chunk.offset, chunk.length)) {
      const int number = errno;
      fail(Failure{system_failure("cannot read the peer's buffer", number)});
      return false;
    }
    mapped_bytes_ += chunk.length;
    ++mapped_unconfirmed_;
    return true;
  }

  /// Places the mapped chunks, if their sources still stood when the copies ended. False if the rail is down.
  [[gnu::noinline]] bool confirm_mapped() {
    const std::size_t chunks = std::exchange(mapped_unconfirmed_, 0);
    placer_.finish();
    full_fence();
    if (load_shared(peer_segment() + segment::revoked) != 0)
      fail({Errc::peer_lost, "the peer took back a message"});
    if (is_down()) return false;
    for (std::size_t count = 0; count < chunks; ++count) sink_.on_placed();
    return true;
  }

  const PeerRegion* find_imported(std::uint64_t region_id) {
    // The memfd was sent before any record that names it was written. No socket holds this many messages, so
    // only a peer that keeps sending them reaches the limit.
    for (std::size_t count = 0; count < max_exported_regions; ++count) {
      if (const PeerRegion* const region = imported_.find(region_id)) return region;
      if (!read_socket()) break;
    }
    return imported_.find(region_id);
  }

  void on_socket_readable(std::uint32_t /*events*/) {
    for (int count = 0; count < 64; ++count) {
      if (!read_socket()) break;
    }
    driver_.poll_set_.activate(*this);
  }

  /// Handles one message. Returns false if there was none, or if the rail has failed.
  bool read_socket() {
    if (state_ != State::open) return false;
    auto input = recv_with_fd<SocketMessage>(connector_.socket());
    if (input.status == RecvStatus::closed) {
      enter(State::peer_closed);
      watch_.stop();
    }
    if (input.status != RecvStatus::received) return false;
    if (input.message.kind == SocketMessage::Kind::descriptor && descriptors_.size() < max_descriptors)
      descriptors_.insert_or_assign(input.message.words[0], std::move(input.file));
    if (input.message.kind != SocketMessage::Kind::region) return true;
    // The region may replace one that is being copied from.
    placer_.finish();
    const PeerAccess access = input.message.words[1] == 1 ? PeerAccess::write : PeerAccess::read;
    if (Failure failure = imported_.add(input.message.words[0], std::move(input.file), access))
      fail(std::move(failure));
    return !is_down();
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  RingWriter writer_;
  RingReader reader_;
  State state_ = State::connecting;
  /// The last poll found the peer's ring empty.
  bool was_idle_ = false;
  /// The sink is owed a call of `on_writable`.
  bool post_refused_ = false;
  /// This counts the frames posted since the last doorbell, except those that joined an open batch.
  std::size_t burst_records_ = 0;
  /// This counts the payload that was staged since the last doorbell.
  std::size_t burst_staged_bytes_ = 0;
  /// The sink had taken this many bytes of a batch when it left the rest.
  std::size_t batch_delivered_ = 0;
  /// This is the size of the last record if that was awaited and short, since the next is likely to match it.
  std::size_t prefetch_size_ = 0;
  std::uint64_t sleep_count_ = 0;
  /// The peer's `segment::sleeping` had this value at the last doorbell.
  std::uint64_t last_woken_sleep_ = 0;
  /// Each posted chunk is released once the peer has read up to its position here.
  Fifo<std::uint64_t> release_positions_;
  Connector connector_;
  Watch watch_{driver_.poller_, Callback<std::uint32_t>::to<&Rail::on_socket_readable>(this)};
  ExportedRegions exported_;
  ImportedRegions imported_;
  /// These wait for `take_descriptor`.
  std::map<std::uint64_t, Fd> descriptors_;
  ChunkPlacer placer_;
  /// This counts the mapped chunks that are claimed and not yet placed. It is zero between polls.
  std::size_t mapped_unconfirmed_ = 0;
  std::uint64_t staged_bytes_ = 0;
  std::uint64_t mapped_bytes_ = 0;
};

}  // namespace headrace::detail::shm
