#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/tcp/record.hpp"

namespace headrace::detail::tcp {

/// What a rail has yet to write. Frames are copied here, and go out at the next chunk boundary.
class Outbox {
 public:
  /// Frames are written once there are this many bytes of them, doorbell or not.
  static constexpr std::size_t burst_bytes = 256 * kib;
  /// How the gathered bytes are to be sent.
  struct Step {
    /// They are all payload of one chunk, and may go by SEND_ZC from this memory.
    const Piece* in_place = nullptr;
    /// Such a payload follows at once.
    bool more = false;
  };

  // Pages that are never written cost nothing, and growing later would allocate in the steady state.
  Outbox() { frames_.reserve(burst_bytes); }

  [[nodiscard]] bool empty() const noexcept { return frames_.empty() && chunks_.empty(); }
  [[nodiscard]] std::size_t frame_bytes() const noexcept { return frames_.size(); }
  [[nodiscard]] std::size_t chunk_count() const noexcept { return records_; }

  void add_raw(ConstBytes bytes) { frames_.append(bytes); }

  void add(FrameHeader head, ConstBytes body) {
    std::byte* const record = frames_.reserve(frame_prefix + body.size());
    frames_.commit(frame_prefix + body.size());
    pack_frame(record, head, body);
  }

  void add(ChunkHeader place, const Piece& source, bool lent = false) {
    Chunk chunk{{}, chunk_header, true, source};
    store(chunk.header.data(), static_cast<std::uint32_t>(source.size) | chunk_mark | (lent ? lent_mark : 0));
    store(chunk.header.data() + 4, place);
    last_header_ = added_++;
    ++records_;
    chunks_.push(chunk);
  }

  /// Adds a prefix of `source` to the chunk that has just been added, and gives its length.
  std::size_t extend(Piece source, bool lent) {
    std::byte* const header = chunks_[chunks_.size() - (added_ - last_header_)].header.data();
    const auto mark = load<std::uint32_t>(header);
    source.size = std::min(source.size, max_chunk - (mark & ~(chunk_mark | lent_mark)));
    if (source.size == 0) return 0;
    store(header, (mark + static_cast<std::uint32_t>(source.size)) | (lent ? lent_mark : 0));
    chunks_.back().last = false;
    chunks_.push({{}, 0, true, source});
    ++added_;
    return source.size;
  }

  /// Lists the next bytes of the stream, up to about `limit`. A payload of `least_in_place` or more is
  /// listed alone, since the headers around it do not stay put for a zero-copy send.
  Step gather(Vectors& vectors, std::size_t least_in_place, std::size_t limit) {
    vectors.clear();
    bool frames_listed = false;
    for (std::size_t index = 0;; ++index) {
      const bool at_boundary = index == 0 ? !in_record_ : chunks_[index - 1].last;
      if (at_boundary && !std::exchange(frames_listed, true))
        vectors.add(frames_.content().data(), frames_.size());
      if (index == chunks_.size() || vectors.room() < 3 || vectors.bytes >= limit) return {};
      const Chunk& chunk = chunks_[index];
      const std::size_t skip = index == 0 ? written_ : 0;
      const bool alone = chunk.source.size >= least_in_place;
      if (skip < chunk.lead) vectors.add(chunk.header.data() + skip, chunk.lead - skip);
      if (alone && vectors.bytes != 0) return {.more = true};
      const std::size_t done = std::max(skip, chunk.lead) - chunk.lead;
      vectors.add(chunk.source.data + done, chunk.source.size - done);
      if (alone) return {.in_place = &chunk.source};
    }
  }

  struct Progress {
    std::size_t chunks = 0;
    std::size_t payload = 0;
  };

  /// The kernel took the first `count` gathered bytes.
  Progress advance(std::size_t count) noexcept {
    Progress progress;
    while (in_record_ && count != 0) advance_chunk(count, progress);
    const std::size_t of_frames = std::min(count, frames_.size());
    frames_.consume(of_frames);
    count -= of_frames;
    while (count != 0) advance_chunk(count, progress);
    return progress;
  }

 private:
  /// One piece of a chunk. Only the first has the header in front of it.
  struct Chunk {
    std::array<std::byte, chunk_header> header{};
    std::size_t lead = 0;
    bool last = true;
    Piece source;
  };

  void advance_chunk(std::size_t& count, Progress& progress) noexcept {
    const std::size_t lead = chunks_.front().lead;
    const std::size_t total = lead + chunks_.front().source.size;
    const std::size_t before = written_;
    written_ = std::min(total, before + count);
    count -= written_ - before;
    progress.payload += std::max(written_, lead) - std::max(before, lead);
    in_record_ = true;
    if (written_ < total) return;
    written_ = 0;
    if (!chunks_.pop().last) return;
    in_record_ = false;
    --records_;
    ++progress.chunks;
  }

  ByteQueue frames_;
  Fifo<Chunk> chunks_;
  std::size_t written_ = 0;  // of the first piece, with its header
  bool in_record_ = false;   // a chunk is partly written, so frames must wait
  std::size_t records_ = 0;
  /// Pieces that have ever been added, and how many of them came before the latest header.
  std::size_t added_ = 0;
  std::size_t last_header_ = 0;
};

}  // namespace headrace::detail::tcp
