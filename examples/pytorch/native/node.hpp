#pragma once

#include "headrace/headrace.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/tcp.hpp"

namespace binding {

using Node = headrace::Node<headrace::Shm, headrace::Tcp>;

}  // namespace binding
