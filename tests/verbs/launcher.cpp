// Runs a command with software NICs in place of this machine's, and is those NICs until it ends.
//   [HEADRACE_VERBS=NICS] soft_verbs COMMAND [ARGUMENT...]
// The status is the command's, or 1 if any of its processes broke a rule of the NICs.
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <system_error>

#include "verbs/network/network.hpp"

namespace soft_verbs {
namespace {

int or_throw(int result, const char* doing) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), doing};
  return result;
}

void prepend(const char* variable, const std::string& value) {
  const char* const old = secure_getenv(variable);
  ::setenv(variable, (old != nullptr ? value + ":" + old : value).c_str(), 1);
}

[[noreturn]] void become(char** command) {
  prepend("LD_PRELOAD", std::filesystem::read_symlink("/proc/self/exe").replace_filename("libsoft_verbs.so"));
  // The library replaces nothing of the sanitizer's, so it may come first.
  prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
  ::execvp(command[0], command);
  std::cerr << "soft_verbs: cannot run " << command[0] << ": " << std::generic_category().message(errno)
            << '\n';
  ::_exit(127);
}

class TemporaryFolder {
 public:
  TemporaryFolder() { or_throw(::mkdtemp(path_.data()) != nullptr ? 0 : -1, "cannot make a folder"); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "soft_verbs.XXXXXX";
};

SharedMemory& share_memory() {
  const int id = or_throw(::shmget(IPC_PRIVATE, SharedMemory::size, SHM_NORESERVE | 0600), "shmget");
  void* const memory = ::shmat(id, nullptr, 0);
  // Linux lets others attach it until the last process has gone.
  ::shmctl(id, IPC_RMID, nullptr);
  or_throw(reinterpret_cast<std::intptr_t>(memory) == -1 ? -1 : 0, "shmat");
  ::setenv(memory_variable, std::to_string(id).c_str(), 1);
  return *static_cast<SharedMemory*>(memory);
}

int listen_in(const std::string& folder) {
  const std::string path = folder + "/socket";
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.copy(address.sun_path, sizeof address.sun_path - 1) != path.size())
    throw std::invalid_argument{"TMPDIR is too long for a socket's name"};
  const int listener = or_throw(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket");
  or_throw(::bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  or_throw(::listen(listener, SOMAXCONN), "listen");
  // Some tests give up root. A connection reaches only the memory of the process that made it.
  if (::geteuid() == 0) {
    or_throw(::chmod(folder.c_str(), 0711), "chmod");
    or_throw(::chmod(path.c_str(), 0666), "chmod");
  }
  ::setenv(socket_variable, path.c_str(), 1);
  return listener;
}

// Passes the commands of the program's processes to the network.
class Server {
 public:
  Server(Network& network, int listener, int signals, pid_t program)
      : network_{network}, program_{program}, watched_{{listener, POLLIN, 0}, {signals, POLLIN, 0}} {}

  // Gives the program's status, as a shell would.
  int serve() {
    for (;;) {
      wait_until(network_.run());
      for (std::size_t index = watched_.size(); index-- > first_connection;) {
        if (watched_[index].revents != 0) take_commands(index);
      }
      if (watched_[0].revents != 0) accept();
      if (watched_[1].revents == 0) continue;
      signalfd_siginfo signal{};
      or_throw(static_cast<int>(::read(watched_[1].fd, &signal, sizeof signal)), "read");
      if (signal.ssi_signo != SIGCHLD) ::kill(program_, static_cast<int>(signal.ssi_signo));
      if (int status = 0; ::waitpid(program_, &status, WNOHANG) == program_)
        return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
  }

 private:
  static constexpr std::size_t first_connection = 2;

  void wait_until(std::optional<Clock::time_point> time) {
    const std::chrono::nanoseconds left = std::max(time.value_or(Clock::time_point{}) - Clock::now(), {});
    const timespec limit{left.count() / 1'000'000'000, left.count() % 1'000'000'000};
    while (::ppoll(watched_.data(), watched_.size(), time ? &limit : nullptr, nullptr) < 0) {
      if (errno != EINTR) or_throw(-1, "ppoll");
    }
  }

  void accept() {
    const int socket = or_throw(::accept4(watched_[0].fd, nullptr, nullptr, SOCK_CLOEXEC), "accept");
    ucred peer{};
    socklen_t size = sizeof peer;
    or_throw(::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size), "getsockopt");
    watched_.push_back({socket, POLLIN, 0});
    answer(socket, {.value = connections_[socket] = network_.connect(socket, peer.pid)});
  }

  void take_commands(std::size_t index) {
    const int socket = watched_[index].fd;
    const Handle connection = connections_.at(socket);
    ssize_t size = 0;
    for (Command command; (size = ::recv(socket, &command, sizeof command, MSG_DONTWAIT)) > 0;) {
      const Reply reply = network_.execute(connection, command);
      if (!std::holds_alternative<command::Doorbell>(command)) answer(socket, reply);
    }
    if (size < 0 && errno == EAGAIN) return;
    network_.disconnect(connection);
    ::close(socket);
    watched_.erase(watched_.begin() + static_cast<std::ptrdiff_t>(index));
  }

  static void answer(int socket, const Reply& reply) { ::send(socket, &reply, sizeof reply, MSG_NOSIGNAL); }

  Network& network_;
  pid_t program_;
  std::vector<pollfd> watched_;
  std::map<int, Handle> connections_;
};

int launch(char** command) {
  if (parse_nics(first_nics(), 0)[0].profile.instant) {
    ::unsetenv(socket_variable);
    become(command);
  }
  const TemporaryFolder folder;
  Network network{share_memory(), first_nics(), folder.path()};
  const int listener = listen_in(folder.path());

  sigset_t caught{};
  sigset_t before{};
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGTERM}) ::sigaddset(&caught, number);
  ::sigprocmask(SIG_BLOCK, &caught, &before);
  const int signals = or_throw(::signalfd(-1, &caught, SFD_CLOEXEC), "signalfd");
  const pid_t program = or_throw(::fork(), "fork");
  if (program == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::sigprocmask(SIG_SETMASK, &before, nullptr);
    become(command);
  }
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);

  const int status = Server{network, listener, signals, program}.serve();
  if (network.broken_rules().empty()) return status;
  std::cerr << "FAILED: " << network.broken_rules().size()
            << " of the NICs' rules were broken, and first: " << network.broken_rules().front() << '\n';
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace soft_verbs

int main(int argc, char** argv) {
  try {
    if (argc < 2)
      throw std::invalid_argument{"usage: [HEADRACE_VERBS=NICS] soft_verbs COMMAND [ARGUMENT...]"};
    return soft_verbs::launch(argv + 1);
  } catch (const std::exception& error) {
    std::cerr << "soft_verbs: " << error.what() << '\n';
    return 2;
  }
}
