// UCX's puts of shuffled pieces, as `throughput --op write --piece` makes them. ucx_perftest puts one buffer
// again and again, which stays in the cache. Only `./dev bench transfer` builds this.
#include <sys/mman.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/duet.hpp"
#include "common/layout.hpp"
#include "common/quantity.hpp"

namespace bench::ucx {
namespace {

void check(ucs_status_t status, const char* doing) {
  if (status != UCS_OK) throw std::runtime_error(std::string{doing} + ": " + ucs_status_string(status));
}

void send_packet(int socket, const void* data, std::size_t size) {
  duet::require(::send(socket, data, size, 0) >= 0, "cannot reach the other process");
}

std::vector<char> receive_packet(int socket) {
  std::vector<char> packet(64 << 10);
  duet::require(::recv(socket, packet.data(), packet.size(), 0) > 0, "cannot hear the other process");
  return packet;
}

/// A worker and its memory. Both last as long as the process.
struct Endpoint {
  ucp_context_h context = nullptr;
  ucp_worker_h worker = nullptr;
  ucp_mem_h registration = nullptr;
  char* memory = nullptr;

  /// A peer on this host can map memory that UCX has allocated, and no other.
  Endpoint(std::size_t size, bool ucx_allocates) {
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_RMA;
    check(ucp_init(&features, nullptr, &context), "ucp_init");
    const ucp_worker_params_t one_thread{};
    check(ucp_worker_create(context, &one_thread, &worker), "ucp_worker_create");

    ucp_mem_map_params_t mapping{};
    mapping.field_mask =
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    mapping.length = size;
    if (ucx_allocates) {
      mapping.flags = UCP_MEM_MAP_ALLOCATE;
    } else {
      mapping.address = duet::map_memory(size, MAP_PRIVATE).data();
    }
    check(ucp_mem_map(context, &mapping, &registration), "ucp_mem_map");
    ucp_mem_attr_t place{};
    place.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
    check(ucp_mem_query(registration, &place), "ucp_mem_query");
    memory = static_cast<char*>(std::memset(place.address, 0x5a, size));
  }

  void wait(ucs_status_ptr_t request) const {
    if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request), "a request failed");
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    check(ucp_request_check_status(request), "a request failed");
    ucp_request_free(request);
  }
};

[[noreturn]] void own_window(int socket, std::size_t size, bool ucx_allocates) {
  const Endpoint own{size, ucx_allocates};
  ucp_address_t* address = nullptr;
  void* key = nullptr;
  std::size_t length = 0;
  check(ucp_worker_get_address(own.worker, &address, &length), "ucp_worker_get_address");
  send_packet(socket, address, length);
  check(ucp_rkey_pack(own.context, own.registration, &key, &length), "ucp_rkey_pack");
  send_packet(socket, key, length);
  send_packet(socket, static_cast<const void*>(&own.memory), sizeof own.memory);
  for (;;) ucp_worker_progress(own.worker);
}

void put_pieces(int socket, std::size_t size, std::size_t piece, duet::Seconds duration) {
  const Layout from{size, piece, Side::source};
  const Layout to{size, piece, Side::destination};
  const Endpoint own{from.extent(), false};
  const std::vector<char> address = receive_packet(socket);
  ucp_ep_params_t peer{};
  peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  peer.address = reinterpret_cast<const ucp_address_t*>(address.data());
  ucp_ep_h connection = nullptr;
  check(ucp_ep_create(own.worker, &peer, &connection), "ucp_ep_create");
  ucp_rkey_h key = nullptr;
  check(ucp_ep_rkey_unpack(connection, receive_packet(socket).data(), &key), "ucp_ep_rkey_unpack");
  std::uint64_t window = 0;
  std::memcpy(&window, receive_packet(socket).data(), sizeof window);

  ucp_request_param_t registered{};
  registered.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
  registered.memh = own.registration;
  const ucp_request_param_t plain{};
  std::array<ucs_status_ptr_t, 256> puts{};
  duet::report_stream(size, duration, 0, [&] {
    for (std::size_t index = 0; index < from.pieces(); ++index) {
      ucs_status_ptr_t& put = puts[index % puts.size()];
      own.wait(put);
      put = ucp_put_nbx(connection, own.memory + from[index].in_memory, from[index].size,
                        window + to[index].in_memory, key, &registered);
    }
    own.wait(ucp_ep_flush_nbx(connection, &plain));
    return 1;
  });
}

}  // namespace
}  // namespace bench::ucx

int main(int argc, char** argv) {
  try {
    using namespace bench;
    const std::string window = argc == 7 ? argv[1] : "";
    if (window != "allocated" && window != "registered") {
      throw std::invalid_argument(
          "the arguments are allocated or registered, and then PIECE_BYTES BYTES SECONDS OWNER_CPU "
          "WRITER_CPU");
    }
    const std::size_t piece = whole_number_of(argv[2]);
    const std::size_t size = whole_number_of(argv[3]);
    std::array<int, 2> sockets{};
    duet::require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0, "no socket");
    const duet::Partner owner{whole_number_of(argv[5]),
                              [&] { ucx::own_window(sockets[0], size + piece, window == "allocated"); }};
    duet::pin(whole_number_of(argv[6]));
    ucx::put_pieces(sockets[1], size, piece, duet::Seconds{seconds_of(argv[4])});
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "ucx_puts: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
