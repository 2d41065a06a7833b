#pragma once

#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp/stream_reader.hpp>

#include "fuzz/sink.hpp"

// These targets fuzz the records in which Tcp and Shm wrap frames and chunks.
namespace fuzz {

// The input is pieces of a stream, each after its length.
inline void fuzz_tcp_records(Input& input) {
  CheckingSink sink;
  in::tcp::StreamReader reader;
  in::tcp::IoVectors vectors;
  while (!input.empty()) {
    const std::uint8_t length = input.byte();
    const Block run(length == 255 ? 9000 : 0, filler);
    in::ConstBytes left = length == 255 ? run : input.bytes(length);
    while (!left.empty()) {
      reader.gather(vectors, length % 2 != 0);
      require(vectors.bytes != 0, "a read asks for something");
      std::size_t count = 0;
      for (const iovec& vector : std::span{vectors.items}.first(vectors.count)) {
        const std::size_t size = std::min(vector.iov_len, left.size() - count);
        in::copy_bytes(static_cast<std::byte*>(vector.iov_base), left.data() + count, size);
        count += size;
      }
      left = left.subspan(count);
      reader.advance(count, sink);
      sink.paused = length % 8 == 7;
      auto status = reader.parse(sink);
      const bool was_paused = sink.paused;
      sink.paused = false;
      if (was_paused && status != in::tcp::StreamReader::Status::malformed) status = reader.parse(sink);
      if (status != in::tcp::StreamReader::Status::needs_input) return;
    }
  }
}

enum class RingStep : std::uint8_t { record, word, message, post, poll, pause, hang_up };

// This drives a real rail, whose peer's segment and socket messages come from the input.
inline void fuzz_shm_records(Input& input) {
  namespace shm = in::shm;
  const hr::Options options;
  in::Poller poller;
  CheckingSink sink;
  shm::Driver<CheckingSink> driver{{options, poller}};
  std::string offer;
  const auto rail = driver.offer(sink, {}, offer);

  const in::SealedMemory segment = in::SealedMemory::create(shm::segment::size);
  static const in::SealedMemory buffer = in::SealedMemory::create(in::page_size());
  in::Fd socket = in::dial_locally(Input{std::as_bytes(std::span{offer})}.raw<in::Secret>());
  in::send_with_fd(socket, shm::SocketMessage{shm::SocketMessage::Kind::hello}, segment.file.get());
  poller.dispatch();
  require(sink.up, "an honest peer attaches");

  std::uint64_t position = 0;
  for (int count = 0; count < 100 && !input.empty() && !sink.failure; ++count) {
    switch (input.choice(RingStep::hang_up)) {
      case RingStep::record: {
        const std::uint64_t kind = input.byte();
        const std::uint64_t length = input.number() & 0xffffff;
        const std::array<std::uint64_t, 6> line{shm::stamp_at(position) | length << 32 | kind << 56,
                                                input.number(),
                                                0,
                                                input.number(),
                                                input.number(),
                                                input.number()};
        in::store(segment.mapping.data() + shm::segment::ring + position % shm::ring_size, line);
        const bool pads = static_cast<shm::RecordKind>(kind) == shm::RecordKind::padding;
        position = pads ? in::round_up(position + 1, shm::ring_size) : position + shm::record_size(length);
        break;
      }
      case RingStep::word: {
        std::byte* const word = segment.mapping.data() + input.byte() % 3 * shm::segment::sleeping;
        in::store(word, input.number());
        break;
      }
      case RingStep::message: {
        const shm::SocketMessage message{static_cast<shm::SocketMessage::Kind>(input.byte()),
                                         {input.number()}};
        const std::array files{buffer.file.get(), -1, poller.fd()};
        in::send_with_fd(socket, message, files[input.byte() % files.size()]);
        break;
      }
      case RingStep::post: {
        Block source(input.number() % shm::max_body + 1);
        if (rail->post(in::ChunkHeader{}, in::Piece{source.data(), source.size()}) != 0)
          sink.sources.emplace_back();
        break;
      }
      case RingStep::poll: poller.dispatch(); break;
      case RingStep::pause: sink.paused = !sink.paused; break;
      case RingStep::hang_up: socket.reset(); break;
    }
    driver.poll();
    driver.arm();
  }
  require_plain(sink.failure.reason);
}

}  // namespace fuzz
