// Checks of several nodes on one port, which hold whether the driver or the library sorts their packets.
#pragma once

#include "support/backend.hpp"

namespace test {

// Nodes on `shared`, each on a thread of its own, echo with one on `other` while another node of `shared`
// is not polled. Gives the stats of one of their channels.
hr::ChannelStats echo_from_shared_port(const Backend& shared, const Backend& other);

}  // namespace test
