// The format of an encoded value. Nothing here uses Python.
//
// A value is a pickle and its parts: the dense tensors and arrays, which the pickle names by their numbers as
// persistent ids. The first tensor of a batch, its head, holds a `Preamble`, the pickle, and then for each
// part a `PartRecord`, its axes and, if it is inline, its bytes. Each other part takes the batch's next
// tensor. What `dumps` gives is a head whose parts are all inline.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "codec_elements.hpp"
#include "headrace/core/error.hpp"

namespace binding::codec {

/// Raise it for any change here, or to the functions of `headrace._codec_reducers` that pickles name.
inline constexpr std::uint32_t format_version = 1;
inline constexpr std::array<char, 4> format_magic{'H', 'R', 'P', 'Y'};

struct Preamble {
  std::array<char, 4> magic = format_magic;
  std::uint32_t version = format_version;
  std::uint64_t parts = 0;
  std::uint64_t pickle_size = 0;
};

enum class Kind : std::uint8_t { tensor, array };
enum class Place : std::uint8_t { in_head, apart };

struct PartRecord {
  Kind kind;
  DType type;
  Place place;
  std::uint8_t rank;
};

inline constexpr std::size_t max_part_rank = 32;

/// These are the types that every supported PyTorch takes through DLPack, and that NumPy has.
constexpr bool can_be_part(Kind kind, DType type) noexcept {
  if (type > DType::complex128 || type == DType::float8_e4m3fn || type == DType::float8_e5m2) return false;
  return kind == Kind::tensor || (kind == Kind::array && type != DType::bfloat16);
}

/// What the receiver makes of a part's bytes. No stride is negative.
struct Layout {
  Kind kind = Kind::tensor;
  DType type = DType::uint8;
  Axes axes;

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(span_of(axes)) * size_of(type); }
};

[[noreturn]] inline void throw_malformed(const std::string& why) {
  throw headrace::Error{headrace::Errc::bad_tensor, "the encoded value is malformed: " + why};
}

/// Reads a head, and trusts none of it. Each field is read once, since a worker can still write to what it
/// lent.
class HeadReader {
 public:
  explicit HeadReader(ConstBytes head) noexcept : rest_{head} {}

  ConstBytes bytes(std::uint64_t size) {
    if (size > rest_.size()) throw_malformed("it is cut short");
    const ConstBytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  Preamble preamble() {
    const auto found = next<Preamble>();
    if (found.magic != format_magic) throw_malformed("it was not written by headrace.DataLoader");
    if (found.version != format_version) {
      throw headrace::Error{headrace::Errc::bad_tensor,
                            "the value is encoded in version " + std::to_string(found.version) +
                                " of the format, and this headrace reads version " +
                                std::to_string(format_version) + "; install the same release on every host"};
    }
    return found;
  }

  PartRecord record() {
    const auto found = next<PartRecord>();
    if (!can_be_part(found.kind, found.type)) throw_malformed("a tensor has an unknown type");
    if (found.place > Place::apart) throw_malformed("a tensor has an unknown place");
    if (found.rank > max_part_rank) throw_malformed("a tensor has too many dimensions");
    return found;
  }

  /// Neither the count of what it gives, nor any offset into it, can overflow.
  Layout layout(PartRecord record) {
    constexpr std::int64_t limit = std::int64_t{1} << 52;
    Layout found{record.kind, record.type, Axes(record.rank)};
    std::int64_t count = 1;
    for (Axis& axis : found.axes) {
      axis = next<Axis>();
      if (axis.extent < 0 || axis.stride < 0) throw_malformed("a tensor has a negative size or stride");
      const std::int64_t extent = std::max<std::int64_t>(axis.extent, 1);
      if (count > limit / extent || axis.stride > limit / extent) throw_malformed("a tensor is too large");
      count *= extent;
    }
    return found;
  }

  void expect_end() const {
    if (!rest_.empty()) throw_malformed("bytes follow its end");
  }

 private:
  template <class T>
  T next() {
    return headrace::detail::load_once<T>(bytes(sizeof(T)).data());
  }

  ConstBytes rest_;
};

}  // namespace binding::codec
