// ZeroMQ's side of the comparison: PUSH to PULL over loopback TCP, each process on one core, which its I/O
// thread shares. As in `throughput`, the sender reuses one buffer and the receiver does not read the payload.
#include <zmq.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/duet.hpp"
#include "common/quantity.hpp"

namespace {

using Endpoint = std::array<char, 64>;

void check(bool ok, const char* what) {
  if (!ok) throw std::runtime_error(std::string{what} + ": " + zmq_strerror(zmq_errno()));
}

// Large messages are fastest lent to ZeroMQ and with a short queue, small ones copied and with a long one.
bool is_large(std::size_t size) { return size >= 4096; }

/// Its I/O thread inherits the caller's core. The socket lasts as long as the process.
void* open_socket(int type, std::size_t size) {
  void* socket = zmq_socket(zmq_ctx_new(), type);
  check(socket != nullptr, "socket");
  const auto set_option = [&](int option, int value) {
    check(zmq_setsockopt(socket, option, &value, sizeof value) == 0, "option");
  };
  for (const int option : {ZMQ_SNDHWM, ZMQ_RCVHWM}) set_option(option, is_large(size) ? 8 : 1000);
  for (const int option : {ZMQ_SNDTIMEO, ZMQ_RCVTIMEO}) set_option(option, 5000);
  return socket;
}

[[noreturn]] void send_until_killed(void* socket, std::size_t size) {
  std::vector<char> payload(size, 1);
  for (;;) {
    if (is_large(size)) {
      zmq_msg_t message;
      zmq_msg_init_data(&message, payload.data(), size, nullptr, nullptr);
      check(zmq_msg_send(&message, socket, 0) >= 0, "send");
    } else {
      check(zmq_send(socket, payload.data(), size, 0) >= 0, "send");
    }
  }
}

void run(std::size_t size, duet::Seconds duration, std::size_t receiver_cpu, std::size_t sender_cpu) {
  Endpoint endpoint{};
  std::array<int, 2> pipe_ends{};
  check(pipe(pipe_ends.data()) == 0, "pipe");
  const duet::Partner sender{sender_cpu, [&] {
                               check(read(pipe_ends[0], endpoint.data(), endpoint.size()) > 0,
                                     "read the endpoint");
                               void* socket = open_socket(ZMQ_PUSH, size);
                               check(zmq_connect(socket, endpoint.data()) == 0, "connect");
                               send_until_killed(socket, size);
                             }};

  duet::pin(receiver_cpu);
  void* socket = open_socket(ZMQ_PULL, size);
  check(zmq_bind(socket, "tcp://127.0.0.1:*") == 0, "bind");
  std::size_t length = endpoint.size();
  check(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint.data(), &length) == 0, "endpoint");
  check(write(pipe_ends[1], endpoint.data(), endpoint.size()) > 0, "write the endpoint");

  const int batch = is_large(size) ? 4 : 1024;
  zmq_msg_t message;
  zmq_msg_init(&message);
  duet::report_stream(size, duration, sender.pid(), [&] {
    for (int i = 0; i < batch; ++i)
      check(zmq_msg_recv(&message, socket, 0) == static_cast<int>(size), "receive");
    return batch;
  });
  zmq_msg_close(&message);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw std::invalid_argument("the arguments are BYTES SECONDS RECEIVER_CPU SENDER_CPU");
    run(bench::whole_number_of(argv[1]), duet::Seconds{bench::seconds_of(argv[2])},
        bench::whole_number_of(argv[3]), bench::whole_number_of(argv[4]));
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "zeromq_stream: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
