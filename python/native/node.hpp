#pragma once

#include <optional>
#include <string>

#include "headrace/auth.hpp"
#include "headrace/headrace.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/tcp.hpp"

namespace binding {

using Node = headrace::Node<headrace::Shm, headrace::Tcp>;

inline headrace::Key key_in(const std::optional<std::string>& file) {
  return file ? headrace::read_key(*file) : headrace::Key{};
}

}  // namespace binding
