// The back ends with several transports or rails run with a key, so the suites see admission on every
// transport.
#pragma once

#include <headrace/auth.hpp>

namespace test {

inline headrace::Key some_key() { return headrace::make_key("a key that is only for tests"); }

}  // namespace test
