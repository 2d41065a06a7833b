#include "support/nodes.hpp"

namespace test {

template hr::AnyNode make_node<TcpNode>(const hr::Options&);
template hr::AnyNode make_node<ShmNode>(const hr::Options&);
template hr::AnyNode make_node<ShmTcpNode>(const hr::Options&);

}  // namespace test
