// Checks the opcodes of a pickle that is not trusted, for which CPython's quick unpickler has no hook.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "codec_format.hpp"

namespace binding::codec {

/// Says whether the pickle sets the state of an object. It throws for an opcode that protocol 5 does not
/// need, such as those that reach a class without `find_class`, or that size the memo.
inline bool pickle_sets_state(std::string_view pickle) {
  // The module `pickletools` describes each opcode.
  constexpr std::string_view no_argument =
      "().012NQR]aelstu}\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94";
  constexpr char build = 'b';
  constexpr char frame = '\x95';

  std::size_t at = 0;
  const auto skip = [&](std::uint64_t size) {
    if (size > pickle.size() - at) throw_malformed("its pickle is cut short");
    at += size;
  };
  const auto number = [&](std::size_t width) {
    skip(width);
    std::uint64_t value = 0;
    std::memcpy(&value, pickle.data() + at - width, width);
    return value;
  };

  bool sets_state = false;
  std::size_t frame_end = 0;
  while (at < pickle.size()) {
    const std::size_t start = at;
    const char opcode = pickle[at];
    ++at;
    switch (opcode) {
      case '\x80':  // PROTO
      case 'K':     // BININT1
      case 'h':     // BINGET
        skip(1);
        break;
      case 'M':  // BININT2
        skip(2);
        break;
      case 'J':  // BININT
      case 'j':  // LONG_BINGET
        skip(4);
        break;
      case 'G':  // BINFLOAT
        skip(8);
        break;
      case 'C':     // SHORT_BINBYTES
      case '\x8a':  // LONG1
      case '\x8c':  // SHORT_BINUNICODE
        skip(number(1));
        break;
      case 'B':     // BINBYTES
      case 'X':     // BINUNICODE
      case '\x8b':  // LONG4
        skip(number(4));
        break;
      case '\x8d':  // BINUNICODE8
      case '\x8e':  // BINBYTES8
      case '\x96':  // BYTEARRAY8
        skip(number(8));
        break;
      case build: sets_state = true; break;
      case frame: {
        const std::uint64_t size = number(8);
        if (start < frame_end || size > pickle.size() - at) throw_malformed("its pickle has a bad frame");
        frame_end = at + size;
        continue;
      }
      default:
        if (no_argument.find(opcode) != std::string_view::npos) break;
        throw_malformed("its pickle has the opcode " + std::to_string(static_cast<unsigned char>(opcode)) +
                        ", which is read only with trust_workers=True");
    }
    // The unpickler would drop the rest of the frame, and then read other opcodes than these.
    if (start < frame_end && at > frame_end) throw_malformed("its pickle has a bad frame");
  }
  return sets_state;
}

}  // namespace binding::codec
