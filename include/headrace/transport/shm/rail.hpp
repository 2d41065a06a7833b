#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "headrace/core/cpu.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/uncached.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/seam/scanner.hpp"
#include "headrace/transport/shm/attachment.hpp"
#include "headrace/transport/shm/lending.hpp"
#include "headrace/transport/shm/ring.hpp"

namespace headrace::detail::shm {

/// A smaller buffer has no memfd, so announcing it would save no copy.
inline constexpr std::size_t eager_limit = Region::least_shared - 1;

template <class Sink>
class Driver;

struct Written;
struct Lending;

/// A ring each way. A chunk in a node's buffer is only described there: the receiver maps the buffer
/// read-only and makes the one copy. Any other chunk is staged through the ring.
template <class Sink>
class Rail : public Scanned, public Hook<Written>, public Hook<Lending> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink, const Secret& secret)
      : driver_{driver},
        sink_{sink},
        link_{driver.poller_, secret, Callback<>::to<&Rail::on_attached>(this)} {
    driver_.scanner_.enrol();
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    driver_.scanner_.dismiss();
    if (!link_.own) return;
    writer_.close_batch();
    // The peer checks this after each copy, so what the caller writes to a source later is not delivered.
    store_shared(link_.own.data() + segment::revoked, 1);
    full_fence();
  }

  Attachment& attachment() noexcept { return link_; }

  bool post(FrameHeader head, ConstBytes body) {
    return writer_.add_to_batch(head, body) || post_apart(head, body);
  }

  std::size_t post(ChunkHeader place, Piece source) {
    if (!has_room(sizeof(Mapped))) return 0;
    if (Region* const region = source.region(); source.size >= least_mapped && lend(region)) {
      source.size = std::min(source.size, max_chunk);
      const auto offset = static_cast<std::uint64_t>(source.data - region->bytes().data());
      write(Kind::mapped_chunk, place, bytes_of(Mapped{region->id(), offset, source.size}));
      unreleased_.push(writer_.position());
    } else {
      source.size = std::min(source.size, max_payload);
      if (!post_long(Kind::staged_chunk, place, {source.data, source.size}, false)) return 0;
      staged_ += source.size;
      unreleased_.push(0);
    }
    driver_.scanner_.scan(*this);
    return source.size;
  }

  bool export_region(Region& region) {
    driver_.scanner_.scan(*this);
    return lend(&region);
  }

  BlockRef import_region(std::uint64_t region) { return BlockRef{find_view(region)}; }

  [[nodiscard]] RailReport report() const {
    RailReport report{"sealed memfd", staged_ + mapped_, staged_, {}};
    if (lent_.refusal() != nullptr) {
      report.fallbacks.push_back(
          {"shm single copy", std::string{"a source was staged, because "} + lent_.refusal()});
    }
    return report;
  }

 private:
  friend Driver<Sink>;
  friend Scanner<Rail>;

  /// The body of a `mapped_chunk`.
  struct Mapped {
    std::uint64_t region;
    std::uint64_t offset;
    std::uint64_t length;
  };

  static constexpr std::size_t least_long = kib;
  static constexpr std::size_t least_mapped = 2 * kib;
  /// Fetching more lines than these ahead of a record slows its writer.
  static constexpr std::size_t max_expected = 8 * cache_line;
  static constexpr std::size_t bytes_per_poll = 256 * kib;

  void on_attached() {
    if (link_.failure) return fail(link_.failure);
    try {
      watch_.set(link_.socket.get(), EPOLLIN);
    } catch (const Error& error) {
      return fail(Failure{error});
    }
    writer_ = {link_.own.data() + segment::ring, link_.peers.data() + segment::consumed};
    reader_ = {link_.peers.data() + segment::ring, link_.own.data() + segment::consumed};
    driver_.scanner_.scan(*this);
    sink_.on_up();
  }

  [[gnu::noinline]] void fail(Failure failure) {
    if (std::exchange(down_, true)) return;
    watch_.stop();
    sink_.on_down(std::move(failure));
  }

  /// The first frames after a doorbell are shown at once, since they may be all that there is.
  [[gnu::flatten, gnu::noinline]] bool post_apart(FrameHeader head, ConstBytes body) {
    if (++burst_ > 2 || !writer_.write_line(head, body)) return post_longer(head, body);
    driver_.want_doorbell(*this);
    return true;
  }

  [[gnu::flatten, gnu::noinline]] bool post_longer(FrameHeader head, ConstBytes body) {
    if (burst_ > 2 && body.size() <= max_batched_body) {
      writer_.close_batch();
      if (writer_.fits(max_batch)) {
        writer_.open_batch();
        driver_.want_doorbell(*this);
        return writer_.add_to_batch(head, body);
      }
    }
    if (body.size() >= least_long) return post_long(Kind::long_frame, head, body, burst_ == 1);
    if (!has_room(body.size())) return false;
    write(Kind::frame, head, body);
    return true;
  }

  template <class Head>
  bool post_long(Kind kind, const Head& head, ConstBytes payload, bool lone) noexcept {
    if (!has_room(in_first_line + payload.size())) return false;
    writer_.write_long(kind, head, payload, lone);
    driver_.want_doorbell(*this);
    return true;
  }

  void end_burst() noexcept {
    writer_.close_batch();
    burst_ = 0;
  }

  bool has_room(std::size_t body) noexcept {
    writer_.close_batch();
    if (writer_.fits(body)) [[likely]] {
      return true;
    }
    refused_ = true;
    driver_.scanner_.scan(*this);
    return false;
  }

  template <class Head>
  void write(Kind kind, const Head& head, ConstBytes body) noexcept {
    writer_.write(kind, head, body);
    driver_.want_doorbell(*this);
  }

  bool lend(Region* region) {
    if (!lent_.lend(region, link_.socket)) return false;
    if (!Hook<Lending>::linked()) driver_.lenders_.push_back(*this);
    return true;
  }

  /// Wakes the peer if it sleeps. The caller has fenced what was written from this look.
  void ring_doorbell(bool for_room) noexcept {
    const std::uint64_t sleep = load_shared(link_.peers.data() + segment::sleeping);
    if (sleep == rung_ || (for_room && sleep % 2 == 0)) return;
    rung_ = sleep;
    send_letter(link_.socket, Letter{});
  }

  [[nodiscard]] bool awaits_reader() const noexcept { return refused_ || !unreleased_.empty(); }

  /// Asks for a doorbell. False if there is work already.
  bool arm() {
    if (down_) return true;
    if (lent_.has_gone() && tend_writer()) return false;
    sleeps_ += 2;
    store_shared(link_.own.data() + segment::sleeping, sleeps_ + (awaits_reader() ? 1 : 0));
    full_fence();
    return !reader_.ready() && !peer_gone_ && !(awaits_reader() && tend_writer());
  }

  bool poll() {
    // Read first: a peer that has gone may have taken our chunks, or left records.
    const bool gone = peer_gone_;
    reader_.expect(expected_);
    bool worked = reader_.ready() && !down_ && ((was_empty_ && read_line()) || read_records());
    was_empty_ = !worked;
    if (awaits_reader() || lent_.has_gone()) worked |= tend_writer();
    if (gone && !worked && !down_) [[unlikely]] {
      return mourn();
    }
    return worked;
  }

  [[gnu::noinline]] bool mourn() {
    fail({Errc::peer_lost, "the connection was closed"});
    return true;
  }

  [[gnu::noinline]] bool tend_writer() {
    if (down_) return false;
    bool worked = false;
    const std::uint64_t consumed = writer_.refresh();
    for (; !unreleased_.empty() && unreleased_.front() <= consumed; worked = true) {
      unreleased_.pop();
      sink_.on_released();
    }
    if (refused_ && has_room(max_body)) {
      refused_ = false;
      worked = true;
      sink_.on_writable();
    }
    // The peer's mapping would keep a freed buffer's pages.
    lent_.sweep([&](std::uint64_t region) {
      if (!has_room(0)) return false;
      write(Kind::forget, ChunkHeader{region, 0}, {});
      return worked = true;
    });
    return worked;
  }

  /// A short frame that comes after a pause is most likely answered at once, so the line for the answer is
  /// fetched meanwhile. False leaves the record to `read_records`.
  bool read_line() {
    const RingReader::Record record = reader_.peek_line();
    if (record.kind == Kind::none || reader_.owes_room()) return false;
    writer_.prepare();
    if (sink_.on_frame(load_once<FrameHeader>(record.head), record.body)) reader_.pop(record);
    expected_ = 0;
    return true;
  }

  [[gnu::flatten, gnu::noinline]] bool read_records() {
    bool lender_waits = false;
    std::size_t bytes = 0;
    for (RingReader::Record record = reader_.peek(); record.kind != Kind::none; record = reader_.peek()) {
      const std::uint64_t before = mapped_;
      if (record.kind == Kind::frame ? !sink_.on_frame(load_once<FrameHeader>(record.head), record.body)
                                     : !take(record))
        break;
      reader_.pop(record);
      lender_waits |= record.kind == Kind::mapped_chunk;
      bytes += record_size(record.body.size()) + (mapped_ - before);
      // A record that comes after a pause is awaited, and looking for another would cost a cache miss.
      if (was_empty_ || bytes >= bytes_per_poll || reader_.owes_room()) break;
    }
    expected_ = was_empty_ && bytes <= max_expected ? bytes : 0;
    if (lender_waits || reader_.owes_room()) {
      reader_.publish();
      full_fence();
      ring_doorbell(true);
    }
    return true;
  }

  bool take_batch(ConstBytes body) {
    if (in_first_line + unpacked_ <= body.size()) {
      const ConstBytes left = body.subspan(in_first_line + unpacked_);
      const Unpacked frames = unpack_frames(left, max_body, sink_);
      unpacked_ = frames.refused ? unpacked_ + frames.bytes : 0;
      if (frames.refused || frames.bytes == left.size()) return !frames.refused;
    }
    fail(bad_record("a malformed batch"));
    return false;
  }

  /// Any record but a `frame`.
  [[gnu::noinline]] bool take(const RingReader::Record& record) {
    if (record.kind == Kind::batch) return take_batch(record.body);
    if (record.kind == Kind::padding) return true;
    if (record.kind == Kind::long_frame && record.body.size() >= in_first_line) {
      return sink_.on_frame(load_once<FrameHeader>(record.head), record.body.subspan(in_first_line));
    }
    if (record.kind == Kind::staged_chunk && record.body.size() >= in_first_line) {
      if (!copy_in(load_once<ChunkHeader>(record.head), record.body.subspan(in_first_line))) return false;
      staged_ += record.body.size() - in_first_line;
      sink_.on_placed();
      return true;
    }
    if (record.kind == Kind::mapped_chunk && record.body.size() == sizeof(Mapped)) {
      return take_mapped(load_once<ChunkHeader>(record.head), load_once<Mapped>(record.body.data()));
    }
    if (record.kind == Kind::forget) {
      views_.forget(load<ChunkHeader>(record.head).transfer);
      return true;
    }
    fail(bad_record("a malformed record"));
    return false;
  }

  Block* find_view(std::uint64_t region) {
    // The memfd was sent before any record that names it was written. No socket holds this many letters, so
    // only a peer that keeps sending them comes to the end.
    for (std::size_t left = max_views; left != 0 && views_.find(region) == nullptr && read_letter(); --left) {
    }
    return views_.find(region);
  }

  bool take_mapped(ChunkHeader place, const Mapped& chunk) {
    const Block* const view = find_view(chunk.region);
    const Bytes source = view != nullptr ? view->bytes : Bytes{};
    if (chunk.offset > source.size() || chunk.length > std::min(source.size() - chunk.offset, max_chunk)) {
      fail(bad_record("a chunk outside its buffer"));
    }
    if (down_ || !copy_in(place, source.subspan(chunk.offset, chunk.length))) return false;
    mapped_ += chunk.length;
    full_fence();
    if (load_shared(link_.peers.data() + segment::revoked) != 0) {
      fail({Errc::peer_lost, "the peer took back a message"});
      return false;
    }
    sink_.on_placed();
    return true;
  }

  bool copy_in(ChunkHeader place, ConstBytes payload) {
    const ChunkTarget target = sink_.claim(place, payload.size());
    if (!target) return false;
    for (std::size_t done = 0; done < payload.size();) {
      const Piece piece = target.at(done, payload.size() - done);
      const bool uncached = place.offset >= most_cached && piece.size >= least_uncached;
      (uncached ? copy_uncached : copy_bytes)(piece.data, &payload[done], piece.size);
      done += piece.size;
    }
    return true;
  }

  void on_letters(std::uint32_t /*events*/) {
    for (int count = 0; count < 64 && read_letter(); ++count) {
    }
    driver_.scanner_.scan(*this);
  }

  bool read_letter() {
    if (down_ || peer_gone_) return false;
    const auto delivery = receive_letter<Letter>(link_.socket);
    if (delivery.status == Post::ended) {
      peer_gone_ = true;
      watch_.stop();
    }
    if (delivery.status != Post::letter) return false;
    if (delivery.letter.kind != Letter::Kind::region) return true;
    if (Failure failure = views_.add(delivery.letter.words[0], delivery.file)) fail(std::move(failure));
    return !down_;
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  RingWriter writer_;
  RingReader reader_;
  bool down_ = false;
  bool peer_gone_ = false;
  bool was_empty_ = false;    // at the last poll
  bool refused_ = false;      // a post was
  std::size_t burst_ = 0;     // frames posted since the last doorbell, but for those that joined a batch
  std::size_t unpacked_ = 0;  // of a batch that the sink left
  std::size_t expected_ = 0;  // the size of the last record, if it was awaited and short
  std::uint64_t sleeps_ = 0;
  std::uint64_t rung_ = 0;          // the peer's sleep that was last answered
  Fifo<std::uint64_t> unreleased_;  // for each chunk, how far the peer must have read
  Attachment link_;
  Watch watch_{driver_.poller_, Callback<std::uint32_t>::to<&Rail::on_letters>(this)};
  LentRegions lent_;
  Views views_;
  std::uint64_t staged_ = 0;
  std::uint64_t mapped_ = 0;
};

}  // namespace headrace::detail::shm
