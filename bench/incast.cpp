// Many senders into one shallow switch buffer, on the tests' simulated network. Prints a JSON object a run.
#include <charconv>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <string_view>
#include <vector>

#include <headrace/packet/cubic.hpp>
#include <headrace/packet/swift.hpp>

#include "packet/harness/flows.hpp"

namespace test::packets {
namespace {

constexpr std::size_t incast_senders = 32;
constexpr Duration incast_onset = 20ms;
constexpr Duration incast_window = 40ms;

double total_of(const std::vector<double>& shares) {
  return std::accumulate(shares.begin(), shares.end(), 0.0);
}

double jain_index(const std::vector<double>& shares) {
  const double squares = std::inner_product(shares.begin(), shares.end(), shares.begin(), 0.0);
  return squares == 0 ? 0
                      : total_of(shares) * total_of(shares) / (static_cast<double>(shares.size()) * squares);
}

/// The share of the link that carried new payload, with its headers. What arrives twice counts once.
double link_use(const std::vector<double>& shares, std::size_t mtu) {
  const std::size_t frame = mtu + sizeof(packet::EthernetHeader);
  const std::size_t headers =
      packet::datagram_overhead + sizeof(packet::Header) + sizeof(packet::ChunkFragment);
  return total_of(shares) * static_cast<double>(frame) / static_cast<double>(frame - headers);
}

template <class Control>
void run_incast(std::string_view controller, std::size_t buffer, bool cold, std::uint64_t seed) {
  const Conditions conditions{.buffer = buffer};
  Flows<Control> net{conditions, incast_senders, seed};
  if (!cold) {
    // A rail exchanges frames before any bulk, and so knows its round trip.
    for (const auto& end : net.ends) end->frames = {8};
    net.run(2ms);
  }
  for (std::size_t flow = 0; flow < incast_senders; ++flow) {
    net.near(flow).chunks.assign(2000, 64 * kib);  // more than the link carries in the whole run
    net.near(flow).most_posted = 4;
  }
  const std::vector<double> onset = net.measure(incast_onset);
  const std::vector<double> shares = net.measure(incast_window);
  std::cout << R"({"controller": ")" << controller << R"(", "buffer_kib": )" << buffer / kib
            << R"(, "cold": )" << std::boolalpha << cold << R"(, "use": )" << link_use(shares, conditions.mtu)
            << R"(, "goodput": )" << total_of(shares) << R"(, "fairness": )" << jain_index(shares)
            << R"(, "onset_use": )" << link_use(onset, conditions.mtu) << R"(, "onset_fairness": )"
            << jain_index(onset) << R"(, "overflows": )" << net.fabric.overflowed << "}\n";
}

template <class Control>
void run_incasts(std::string_view controller, std::uint64_t seed) {
  for (const std::size_t buffer : {32 * kib, 128 * kib}) {
    for (const bool cold : {false, true}) run_incast<Control>(controller, buffer, cold, seed);
  }
}

}  // namespace
}  // namespace test::packets

int main(int argc, char** argv) try {
  const std::string_view text = argc == 2 ? argv[1] : "";
  std::uint64_t seed = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), seed);
  if (error != std::errc{} || rest != text.end()) throw std::invalid_argument("give one number, the seed");
  test::packets::run_incasts<headrace::detail::packet::Swift>("swift", seed);
  test::packets::run_incasts<headrace::detail::packet::Cubic>("cubic", seed);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "incast: " << error.what() << '\n';
  return EXIT_FAILURE;
}
