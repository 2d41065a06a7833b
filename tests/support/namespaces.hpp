// Containers and networks of the test's own. All of this is for children, and vanishes with them.
#pragma once

#include <initializer_list>
#include <string>

#include "support/child.hpp"

namespace test {

// Enters new namespaces, given as CLONE_NEW* flags, as root of a new user namespace.
void enter_namespaces(int flags);

// Enters a network that has only loopback.
void enter_empty_network();

// Runs iproute2's ip.
void ip(std::initializer_list<std::string> arguments);

// Runs nftables' commands.
void nft(const std::string& commands);

inline const std::string near_host = "192.0.2.1";
inline const std::string far_host = "192.0.2.2";
inline const std::string far_device = "far";

// Makes this process the host `near_host`, and runs `body` on `far_host`, at the other end of a veth.
Child start_far_host(const Child::Body& body);

}  // namespace test
