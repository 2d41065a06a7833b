// What users type: addresses, sizes and subnets. No name is ever looked up.
#include <headrace/core/address.hpp>
#include <headrace/core/size.hpp>
#include <headrace/packet/subnet.hpp>

#include "fuzz/target.hpp"

namespace fuzz {
namespace {

void read_endpoints(std::string_view text) {
  const std::vector<in::Endpoint> endpoints = in::parse_endpoints(text);
  require(!endpoints.empty() && endpoints.size() <= in::max_addresses, "a list is within its limit");
  for (const in::Endpoint& endpoint : endpoints) {
    require_plain(endpoint.host);
    const in::Endpoint again = in::parse_endpoints(endpoint.text()).at(0);
    require(again.host == endpoint.host && again.port == endpoint.port, "an address reads back");
    // The resolver would take a scope that names no interface for part of a host name.
    if (!endpoint.numeric() || endpoint.host.find('%') != std::string::npos) continue;
    for (const in::SocketAddress& address : in::resolve(endpoint))
      require(in::parse_endpoint(address.text()).port == endpoint.port, "a resolved address keeps its port");
  }
}

void read_size(std::string_view text) {
  const std::size_t size = hr::parse_size(text);
  require(hr::parse_size(in::format_size(size)) == size, "a size reads back");
}

void read_subnet(std::string_view text) {
  const std::size_t bar = std::min(text.find('|'), text.size());
  const auto subnet =
      in::packet::Subnet::parse(text.substr(0, bar), text.substr(std::min(bar + 1, text.size())));
  require(subnet.contains(subnet.ip) && !subnet.contains(~subnet.ip),
          "a subnet holds its own address, and not all");
  require(subnet.contains(subnet.next_hop(~subnet.ip)), "the next hop is on the link");
}

void fuzz_addresses(Input input) {
  const std::string_view text = text_of(input.rest());
  for (const auto read : {read_endpoints, read_size, read_subnet}) {
    try {
      read(text);
    } catch (const hr::Error& error) {
      require_plain(error.what());
    }
  }
  require_plain(in::printable(text));
  const std::string lines = in::printable_lines(text);
  require(in::printable_lines(lines) == lines && lines.find_first_of("\x1b\r\x7f") == std::string::npos,
          "a message has no control character but the newline");
}

std::vector<std::string> address_seeds() {
  return {"127.0.0.1:7000, node7:0,[::1]:65535",
          "[::ffff:10.0.0.1]:1",
          "[fe80::1%lo]:7",
          "tcp://a:1",
          " 1.5 GiB ",
          "18446744073709551615",
          "10.0.0.7/24|10.0.0.1",
          "caf\xc3\xa9\n\xf0\x9f\x8c\x8a"};
}

const bool has_addresses = enrol("addresses", {fuzz_addresses, address_seeds});

}  // namespace
}  // namespace fuzz
