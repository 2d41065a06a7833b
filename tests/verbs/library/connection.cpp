#include "verbs/library/connection.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "verbs/network/network.hpp"

namespace soft_verbs {
namespace {

// It is made as the library loads, before a test can change its user or its environment, and never destroyed.
struct Site {
  Site() {
    void* mapped = MAP_FAILED;
    if (const char* const path = secure_getenv(socket_variable)) {
      std::strncpy(address.sun_path, path, sizeof address.sun_path - 1);
      const char* const id = secure_getenv(memory_variable);
      if (id != nullptr) mapped = ::shmat(std::stoi(id), nullptr, 0);
    } else if (parse_nics(first_nics(), 0)[0].profile.instant) {
      mapped = ::mmap(nullptr, SharedMemory::size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (mapped != MAP_FAILED) network = new Network{*static_cast<SharedMemory*>(mapped), first_nics(), ""};
    }
    if (mapped != MAP_FAILED) memory = static_cast<SharedMemory*>(mapped);
  }

  // The mutex must be held.
  void run_network() { work_waits.store(network->run().has_value(), std::memory_order_relaxed); }

  SharedMemory* memory = nullptr;
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  Network* network = nullptr;
  std::mutex mutex;
  std::atomic<bool> work_waits{false};
};

Site site;

// The doorbells of many queue pairs can fill the socket, which the program may have set not to block.
bool send_command(int fd, const Command& command) {
  for (;;) {
    const ssize_t sent = ::send(fd, &command, sizeof command, MSG_NOSIGNAL);
    if (sent >= 0 || (errno != EINTR && errno != EAGAIN)) return sent > 0;
    pollfd writable{fd, POLLOUT, 0};
    ::poll(&writable, 1, -1);
  }
}

}  // namespace

SharedMemory& shared_memory() {
  if (site.memory == nullptr) {
    static_cast<void>(
        std::fputs("soft_verbs: there is no network; start the program with soft_verbs\n", stderr));
    std::abort();
  }
  return *site.memory;
}

void resume_waiting_work() {
  if (!site.work_waits.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock{site.mutex};
  site.run_network();
}

Connection::Connection() {
  if (site.network != nullptr) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
    fd_ = ends[0];
    network_fd_ = ends[1];
    const std::lock_guard lock{site.mutex};
    handle_ = site.network->connect(network_fd_, ::getpid());
    return;
  }
  fd_ = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (fd_ < 0) return;
  Reply greeting;
  if (::connect(fd_, reinterpret_cast<const sockaddr*>(&site.address), sizeof site.address) == 0 &&
      receive(greeting)) {
    handle_ = greeting.value;
    return;
  }
  ::close(std::exchange(fd_, -1));
  errno = ENODEV;
}

Connection::~Connection() {
  if (network_fd_ >= 0) {
    const std::lock_guard lock{site.mutex};
    site.network->disconnect(handle_);
    ::close(network_fd_);
  }
  if (fd_ >= 0) ::close(fd_);
}

Reply Connection::call(const Command& command) {
  if (site.network != nullptr) {
    const std::lock_guard lock{site.mutex};
    return site.network->execute(handle_, command);
  }
  const std::lock_guard lock{calling_};
  Reply reply;
  return send_command(fd_, command) && receive(reply) ? reply : Reply{.error = EIO};
}

void Connection::ring(Handle queue_pair, Ring<WorkRequest>& sends) {
  if (site.network != nullptr) {
    const std::lock_guard lock{site.mutex};
    site.network->ring(queue_pair);
    site.run_network();
  } else if (!sends.signal.exchange(true)) {
    send_command(fd_, command::Doorbell{queue_pair});
  }
}

int Connection::break_rule(int error, const std::string& rule) {
  call(command::BreakRule{to_text<sizeof command::BreakRule::rule>(rule)});
  return error;
}

bool Connection::next_event(Event& event) const {
  const ssize_t size = ::recv(fd_, &event, sizeof event, 0);
  if (size == 0) errno = EIO;
  return size > 0;
}

// The program may have set the descriptor not to block, which a command of the kernel's ignores.
bool Connection::receive(Reply& reply) const {
  for (;;) {
    const ssize_t size = ::recv(fd_, &reply, sizeof reply, 0);
    if (size >= 0 || (errno != EINTR && errno != EAGAIN)) return size == sizeof reply;
    pollfd readable{fd_, POLLIN, 0};
    ::poll(&readable, 1, -1);
  }
}

}  // namespace soft_verbs
