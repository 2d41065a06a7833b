// The node types that several executables use.
#pragma once

#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "support/backend.hpp"

namespace test {

using TcpNode = hr::Node<hr::Tcp>;
using ShmNode = hr::Node<hr::Shm>;
using ShmTcpNode = hr::Node<hr::Shm, hr::Tcp>;

}  // namespace test
