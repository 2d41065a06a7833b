// Where the pieces of a message lie in memory. It reads none of the library, so that the programs which
// headrace is compared with scatter their bytes in the same way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace bench {

/// Each side of a transfer has an order of its own.
enum class Side : std::uint8_t { source, destination };

/// Cuts a message into pieces of one size, the last of which may be short, and gives each a place.
class Layout {
 public:
  struct Piece {
    std::size_t in_message;
    std::size_t in_memory;
    std::size_t size;
  };

  /// The whole message as one piece.
  explicit Layout(std::size_t size = 0) : size_{size}, piece_{size}, places_{0} {}

  /// A `piece` of zero leaves the message whole.
  Layout(std::size_t size, std::size_t piece, Side side) : Layout{size} {
    if (piece == 0 || piece >= size) return;
    piece_ = piece;
    places_.resize((size + piece - 1) / piece);
    std::iota(places_.begin(), places_.end(), std::size_t{0});
    // Two hosts must agree on the order, and that of std::shuffle differs among standard libraries.
    std::mt19937_64 random{static_cast<std::uint64_t>(side)};
    for (std::size_t left = places_.size(); left > 1; --left)
      std::swap(places_[left - 1], places_[random() % left]);
  }

  std::size_t size() const { return size_; }
  std::size_t pieces() const { return places_.size(); }
  /// The memory that the places take together.
  std::size_t extent() const { return pieces() * piece_; }

  Piece operator[](std::size_t index) const {
    return {index * piece_, places_[index] * piece_, std::min(piece_, size_ - (index * piece_))};
  }

 private:
  std::size_t size_;
  std::size_t piece_;
  std::vector<std::size_t> places_;
};

}  // namespace bench
