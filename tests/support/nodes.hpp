// The node types that several executables use. They are compiled once, in nodes.cpp.
#pragma once

#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "support/backend.hpp"

namespace test {

using TcpNode = hr::Node<hr::Tcp>;
using ShmNode = hr::Node<hr::Shm>;
using ShmTcpNode = hr::Node<hr::Shm, hr::Tcp>;

extern template hr::AnyNode make_node<TcpNode>(const hr::Options&);
extern template hr::AnyNode make_node<ShmNode>(const hr::Options&);
extern template hr::AnyNode make_node<ShmTcpNode>(const hr::Options&);

}  // namespace test
