#pragma once

#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/key.hpp"

// This header makes shared keys. Link with `headrace::auth`.
namespace headrace {

/// Makes a key for `Options::key` from a copy of 16 to 4096 bytes. Text is the same key with a byte-order
/// mark, with blanks around it, with any line ends, and in UTF-16 or UTF-32. A binary key loses only line
/// ends at its end. Throws `Errc::bad_option` for another length, or a blank key. Any thread may call it.
[[nodiscard]] Key make_key(std::string_view text);

/// Does the same with the content of a file or a pipe. It blocks until the end, and throws if it cannot read.
[[nodiscard]] Key read_key(const std::string& path);

}  // namespace headrace

// The compiled library has keys only in a build that defines HEADRACE_WITH_AUTH, as `headrace::auth` does.
#if !defined(HEADRACE_SEPARATE_COMPILATION) || !defined(HEADRACE_WITH_AUTH)
#include "headrace/auth/calls.hpp"
#endif
