#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <headrace/core/bytes.hpp>
#include <headrace/core/text.hpp>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// What the fuzz targets share. Memory that the library is given has its exact size, so that ASan guards it.
namespace fuzz {

namespace hr = headrace;
namespace in = headrace::detail;

using Block = std::vector<std::byte>;

// A fuzzer's input, read from the front. Past its end come zeros.
class Input {
 public:
  explicit Input(in::ConstBytes bytes) : left_{bytes} {}

  [[nodiscard]] bool empty() const { return left_.empty(); }

  in::ConstBytes bytes(std::size_t most) {
    const in::ConstBytes taken = left_.first(std::min(most, left_.size()));
    left_ = left_.subspan(taken.size());
    return taken;
  }

  in::ConstBytes rest() { return bytes(left_.size()); }

  template <class T>
  T raw() {
    std::array<std::byte, sizeof(T)> padded{};
    std::ranges::copy(bytes(sizeof(T)), padded.begin());
    return in::load<T>(padded.data());
  }

  std::uint8_t byte() { return raw<std::uint8_t>(); }

  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(byte() % (static_cast<unsigned>(last) + 1));
  }

  // One byte for a small number, and few for one near a power of two.
  std::uint64_t number() {
    const std::uint8_t first = byte();
    if (first < 252) return first;
    if (first == 252) return raw<std::uint16_t>();
    if (first == 253) return ~std::uint64_t{byte()};
    if (first == 254) return raw<std::uint64_t>();
    const std::uint8_t shape = byte();
    return (std::uint64_t{1} << shape % 64) + shape / 64 - 1;
  }

 private:
  in::ConstBytes left_;
};

struct Target {
  void (*run)(Input);
  std::vector<std::string> (*seeds)();
};

inline std::map<std::string, Target>& targets() {
  static std::map<std::string, Target> all;
  return all;
}

inline bool enrol(const char* name, Target target) { return targets().emplace(name, target).second; }

// A seed, from numbers and enumerators that each fit a byte.
template <class... Values>
std::string script(Values... values) {
  return {static_cast<char>(values)...};
}

inline std::string_view text_of(in::ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class T>
std::string wire_text(const T& value) {
  return std::string{text_of(in::bytes_of(value))};
}

inline Block block_of(in::ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "broken invariant: %s\n", what);
  std::abort();
}

inline void require_plain(std::string_view text) {
  require(std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; }),
          "a reason is plain text");
}

// Reads every byte, for ASan to check.
inline void touch(in::ConstBytes bytes) {
  static Block copy;
  copy.assign(bytes.begin(), bytes.end());
}

}  // namespace fuzz
