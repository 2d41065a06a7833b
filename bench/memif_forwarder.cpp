// What a memif link can do with no protocol: one process cuts messages into frames, and the other copies each
// payload to its place. The frames, the copies and the working set are those of `throughput` on `Dpdk`, but
// nothing is checked, acknowledged or paced.
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/duet.hpp"
#include "common/quantity.hpp"

namespace {

/// A rail's frame has this many bytes of headers. Here they hold only the payload's offset in its message.
constexpr std::uint16_t header_size = 106;
constexpr std::size_t max_burst = 128;

struct Trial {
  [[nodiscard]] std::size_t frame_size() const { return mtu + RTE_ETHER_HDR_LEN; }

  std::size_t size;
  std::size_t mtu;
  std::size_t ring;
  std::uint16_t burst;
  duet::Seconds duration;
  std::size_t receiver_cpu;
  std::size_t sender_cpu;
  std::string socket = "/memif-forwarder-" + std::to_string(getpid());
};

void check(int status, const char* doing) {
  if (status < 0) throw std::runtime_error{std::string{doing} + ": " + rte_strerror(rte_errno)};
}

/// Starts the EAL and its only port, and gives the port's pool.
rte_mempool* open_link(const Trial& trial, const std::string& role, std::size_t cpu) {
  const std::size_t slot_size = (trial.frame_size() + 63) / 64 * 64;
  // The EAL keeps pointers into them.
  static std::vector<std::string> arguments{"memif_forwarder",
                                            "--no-huge",
                                            "-m",
                                            "256",
                                            "--no-shconf",
                                            "--no-pci",
                                            "--no-telemetry",
                                            "--iova-mode=va",
                                            "--log-level=critical",
                                            "--lcores=0@" + std::to_string(cpu),
                                            "--vdev=net_memif0,role=" + role + ",socket=" + trial.socket +
                                                ",bsize=" + std::to_string(slot_size) +
                                                ",rsize=" + std::to_string(std::countr_zero(trial.ring))};
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());
  check(rte_eal_init(static_cast<int>(argv.size()), argv.data()), "cannot start DPDK");

  const auto room = static_cast<std::uint16_t>(RTE_PKTMBUF_HEADROOM + std::max<std::size_t>(slot_size, 2048));
  rte_mempool* const pool = rte_pktmbuf_pool_create("frames", 1023, 2 * max_burst, 0, room, SOCKET_ID_ANY);
  check(pool != nullptr ? 0 : -1, "cannot make a pool");
  const rte_eth_conf settings{};
  check(rte_eth_dev_configure(0, 1, 1, &settings), "cannot configure memif");
  check(rte_eth_rx_queue_setup(0, 0, 1024, 0, nullptr, pool), "cannot set up memif");
  check(rte_eth_tx_queue_setup(0, 0, 1024, 0, nullptr), "cannot set up memif");
  check(rte_eth_dev_start(0), "cannot start memif");
  return pool;
}

void await_link() {
  const auto deadline = duet::Clock::now() + std::chrono::seconds{20};
  for (rte_eth_link link{}; rte_eth_link_get_nowait(0, &link) != 0 || link.link_status == 0; usleep(1000)) {
    if (duet::Clock::now() > deadline) throw std::runtime_error{"the memif link did not come up"};
  }
}

/// The payload is attached, so that only the driver copies it.
void build_frame(rte_mbuf& head, rte_mbuf& tail, std::size_t offset, std::span<char> payload) {
  const auto length = static_cast<std::uint16_t>(payload.size());
  std::memcpy(rte_pktmbuf_mtod(&head, char*), &offset, sizeof offset);
  auto* const shared = new (tail.buf_addr) rte_mbuf_ext_shared_info{[](void*, void*) {}, nullptr, 1};
  rte_pktmbuf_attach_extbuf(&tail, payload.data(), 0, length, shared);
  tail.data_len = length;
  head.data_len = header_size;
  head.pkt_len = std::uint32_t{header_size} + length;
  head.next = &tail;
  head.nb_segs = 2;
}

[[noreturn]] void send_for_ever(const Trial& trial, int server_started) {
  // A server refuses a client that comes before it has started.
  eventfd_t ignored = 0;
  duet::require(eventfd_read(server_started, &ignored) == 0, "cannot wait for the receiver");
  rte_mempool* const pool = open_link(trial, "client", trial.sender_cpu);
  await_link();
  const std::span<char> message = duet::map_memory(trial.size, MAP_PRIVATE);
  std::ranges::fill(message, 'x');
  std::array<rte_mbuf*, 2 * max_burst> mbufs{};
  for (std::size_t offset = 0;;) {
    check(rte_pktmbuf_alloc_bulk(pool, mbufs.data(), 2U * trial.burst), "cannot allocate");
    for (std::size_t index = 0; index < trial.burst; ++index) {
      const std::size_t length = std::min(trial.frame_size() - header_size, message.size() - offset);
      build_frame(*mbufs[index], *mbufs[trial.burst + index], offset, message.subspan(offset, length));
      offset = offset + length == message.size() ? 0 : offset + length;
    }
    for (std::size_t sent = 0; sent < trial.burst;)
      sent += rte_eth_tx_burst(0, 0, &mbufs[sent], static_cast<std::uint16_t>(trial.burst - sent));
  }
}

void receive(const Trial& trial, pid_t sender, int server_started) {
  open_link(trial, "server", trial.receiver_cpu);
  duet::require(eventfd_write(server_started, 1) == 0, "cannot wake the sender");
  await_link();
  const std::span<char> message = duet::map_memory(trial.size, MAP_PRIVATE);
  std::array<rte_mbuf*, max_burst> mbufs{};
  duet::report_stream(trial.size, trial.duration, sender, [&] {
    std::size_t messages = 0;
    while (messages == 0) {
      const std::uint16_t count = rte_eth_rx_burst(0, 0, mbufs.data(), trial.burst);
      for (const rte_mbuf* const mbuf : std::span{mbufs}.first(count)) {
        const char* const frame = rte_pktmbuf_mtod(mbuf, const char*);
        const std::size_t length = mbuf->data_len - std::size_t{header_size};
        std::size_t offset = 0;
        std::memcpy(&offset, frame, sizeof offset);
        std::memcpy(&message[offset], frame + header_size, length);
        if (offset + length == message.size()) ++messages;
      }
      rte_pktmbuf_free_bulk(mbufs.data(), count);
    }
    return messages;
  });
  if (static_cast<std::size_t>(std::ranges::count(message, 'x')) != message.size())
    throw std::runtime_error{"some of the message never arrived"};
}

Trial parse(std::span<char*> words) {
  if (words.size() != 8)
    throw std::invalid_argument{"the arguments are BYTES MTU RING BURST SECONDS RECEIVER_CPU SENDER_CPU"};
  const auto number = [&](std::size_t index) { return bench::whole_number_of(words[index]); };
  if (number(1) == 0 || number(2) < 576 || number(2) > 16000 || !std::has_single_bit(number(3)) ||
      number(3) < 2 || number(3) > 16384 || number(4) == 0 || number(4) > max_burst) {
    throw std::invalid_argument{
        "BYTES must be above 0, MTU from 576 to 16000, RING a power of two from 2 to 16384, and BURST from 1 "
        "to "
        "128"};
  }
  return {number(1),
          number(2),
          number(3),
          static_cast<std::uint16_t>(number(4)),
          duet::Seconds{bench::seconds_of(words[5])},
          number(6),
          number(7)};
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Trial trial = parse({argv, static_cast<std::size_t>(argc)});
    const int server_started = eventfd(0, 0);
    const duet::Partner sender{trial.sender_cpu, [&] { send_for_ever(trial, server_started); }};
    receive(trial, sender.pid(), server_started);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "memif_forwarder: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
