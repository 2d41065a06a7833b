// The worker and the trainer. Neither names a transport.
//
// Both have the same list of files. A file travels as pieces tagged with its place in the list, and a piece
// shorter than `piece_size`, perhaps empty, is its last. So a file of any size fits through a small pool.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <vector>

#include <headrace/headrace.hpp>

#include "files.hpp"

namespace stream_files {

namespace hr = headrace;

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline constexpr std::size_t piece_size = std::size_t{256} << 10;
inline constexpr std::size_t in_flight = 8;
// Twice what is in flight, so that a piece fits however the leases lie; and half of the usual memlock limit.
inline constexpr std::size_t pool_size = 2 * in_flight * piece_size;

/// In place of a piece: the worker could not read the file. The message is the errno.
inline constexpr hr::Tag unreadable_tag{0};

inline hr::Tag file_tag(std::size_t index) { return hr::Tag{index + 1}; }

inline void check(const hr::Result& result, const char* what) {
  if (result.error) throw std::system_error(result.error, what);
}

inline void send_files(hr::AnyNode& node, hr::Channel& channel, std::span<const fs::path> files) {
  // Files are read straight into a node's buffer. Shared memory moves that with one copy, where it would
  // have to stage a plain span.
  hr::Buffer buffer = node.allocate(in_flight * piece_size);
  std::array<hr::Request, in_flight> sends;
  std::size_t sent = 0;

  for (std::size_t index = 0; index < files.size(); ++index) {
    File file{files[index]};
    for (std::size_t size = piece_size; size == piece_size; ++sent) {
      hr::Request& send = sends[sent % in_flight];
      if (send) check(send.wait(), "sending");
      const std::size_t offset = sent % in_flight * piece_size;
      const std::span<std::byte> place = buffer.slice(offset, piece_size).bytes();

      size = file.read(place);
      if (const int error = file.error().value(); error != 0) {
        size = sizeof error;
        std::memcpy(place.data(), &error, size);
      }
      send = channel.send(file.error() ? unreadable_tag : file_tag(index), buffer.slice(offset, size));
    }
  }

  for (hr::Request& send : sends) {
    if (send) check(send.wait(), "sending");
  }
  check(channel.close().wait(), "closing");
}

struct Delivery {
  /// Files that arrived whole and equal to the disk's, and their bytes.
  std::size_t files = 0;
  std::uint64_t bytes = 0;
  Seconds elapsed{};
  Seconds checking{};
  std::vector<Unreadable> unreadable;
};

class Trainer {
 public:
  Trainer(hr::Channel& channel, hr::Pool& pool) : channel_{&channel}, pool_{&pool} {
    for (hr::Request& receive : receives_) receive = channel.recv(hr::any_tag, pool);
  }

  /// Throws if a file differs from the one on disk.
  Delivery receive_files(std::span<const fs::path> files) {
    const auto start = Clock::now();
    for (std::size_t index = 0; index < files.size(); ++index) receive_file(files[index], file_tag(index));
    delivery_.elapsed = Clock::now() - start;

    if (next_piece().error != hr::Errc::closed)
      throw std::runtime_error("the worker did not close the channel");
    return delivery_;
  }

 private:
  hr::Result next_piece() {
    hr::Request& receive = receives_[received_++ % in_flight];
    hr::Result piece = receive.wait();
    receive = channel_->recv(hr::any_tag, *pool_);
    return piece;
  }

  void receive_file(const fs::path& path, hr::Tag tag) {
    File file{path};
    std::uint64_t total = 0;
    for (std::size_t size = piece_size; size == piece_size; total += size) {
      // `piece.buffer` is a lease of pinned memory. It goes back to the pool when `piece` does.
      hr::Result piece = next_piece();
      check(piece, "receiving");
      size = piece.size;
      if (piece.tag == unreadable_tag && size == sizeof(int)) {
        int error = 0;
        std::memcpy(&error, piece.buffer.bytes().data(), size);
        delivery_.unreadable.push_back({path, {error, std::generic_category()}});
        return;
      }
      if (piece.tag != tag || !continues(file, piece.buffer.bytes())) {
        throw std::runtime_error(shown(path) + " differs from what arrived; did it change during the run?");
      }
    }
    ++delivery_.files;
    delivery_.bytes += total;
  }

  /// This is where a real trainer would use the bytes.
  bool continues(File& file, std::span<const std::byte> piece) {
    const auto start = Clock::now();
    const std::size_t size = file.read(on_disk_);
    const bool same = !file.error() && size == piece.size() &&
                      (size == 0 || std::memcmp(on_disk_.data(), piece.data(), size) == 0);
    delivery_.checking += Clock::now() - start;
    return same;
  }

  hr::Channel* channel_;
  hr::Pool* pool_;
  std::array<hr::Request, in_flight> receives_;
  std::size_t received_ = 0;
  std::vector<std::byte> on_disk_ = std::vector<std::byte>(piece_size);
  Delivery delivery_;
};

}  // namespace stream_files
