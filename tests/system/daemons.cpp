// A process that has closed, reused or piled up descriptors, or lowered a limit, as daemons do.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/trace.hpp"

namespace test {
namespace {

Backend daemon_backend(bool on_shm) { return on_shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>(); }

// On Shm, this passes a descriptor.
bool carries_buffer(Link& link, const hr::Buffer& source, std::uint64_t seed) {
  Bytes destination(source.size());
  hr::Request send = link.tx.send(tag, source);
  return !link.finish(link.rx.recv(tag, destination)).error && !link.finish(send).error &&
         matches(destination, seed);
}

bool carries_buffer(Link& link) { return carries_buffer(link, filled(link.tx_node, large, 1), 1); }

// Lists the open descriptors from `first` on, without the one that the listing itself takes.
std::vector<int> descriptors_from(int first) {
  std::vector<int> all = open_descriptors();
  std::erase_if(all, [&](int fd) { return fd < first || ::fcntl(fd, F_GETFD) < 0; });
  return all;
}

TEST_CASE("nothing takes the number of a standard descriptor that is closed") {
  Backend chosen = daemon_backend(GENERATE(false, true));
  const unsigned closed = GENERATE(1U, 2U, 4U, 7U);
#ifdef HEADRACE_SANITIZED
  if (closed == 7U) return skip("with all three closed, UBSan's own pipe takes two, and can be written to");
#endif
  const ScratchFile trace;
  chosen.options.trace_file = trace.path();
  check_in_child([&] {
    std::vector<int> numbers;
    for (int fd = 0; fd < 3; ++fd) {
      if ((closed >> fd & 1U) != 0) numbers.push_back(fd);
    }
    for (const int fd : numbers) ::close(fd);
    // No moment may come at which output has somewhere to go.
    std::atomic<bool> wrote{false};
    std::jthread printer{[&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::yield()) {
        for (const int fd : numbers) {
          if (::write(fd, "stray!\n", 8) >= 0) wrote = true;
        }
      }
    }};
    Link link{chosen};
    const hr::Buffer source = filled(link.tx_node, large, 1);
    EXPECT(carries_buffer(link, source, 1) && link.carries());
    printer = {};
    EXPECT(!wrote);
    for (const int fd : numbers) EXPECT(::fcntl(fd, F_GETFD) < 0);
  });
}

TEST_CASE("a standard number that another thread gives up at the last moment is not kept") {
  check_in_child([] {
    // A resolver's socket may take the number of a closed standard descriptor, and end at any time.
    const auto socket = hr::detail::Fd::open([] {
      ::close(STDOUT_FILENO);
      return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    });
    EXPECT(socket.get() > STDERR_FILENO && socket.intact());
    EXPECT(::fcntl(STDOUT_FILENO, F_GETFD) < 0);
  });
}

TEST_CASE("descriptors above 1,024 serve") {
  const Backend chosen = daemon_backend(GENERATE(false, true));
  check_in_child([&] {
    allow_descriptors(4096);
    std::vector<Descriptor> others;
    while (others.empty() || others.back().get() < 2000)
      others.emplace_back(checked(::dup(STDERR_FILENO), "dup"));
    Link link{chosen};
    EXPECT(link.tx_node.fd() > 2000 && carries_buffer(link));
  });
}

TEST_CASE("a child that reuses its parent's numbers keeps them when it drops what it inherited") {
  const Backend chosen = daemon_backend(GENERATE(false, true));
  std::optional<Link> inherited{std::in_place, chosen};
  hr::Buffer buffer = filled(inherited->tx_node, large, 1);
  REQUIRE(carries_buffer(*inherited, buffer, 1));
  const bool for_own_node = GENERATE(false, true);
  Child child{[&](const Line&) {
    std::optional<Link> own;
    if (for_own_node) own.emplace(chosen);
    const Descriptor log{checked(::memfd_create("log", 0), "memfd_create")};
    std::vector<Descriptor> copies;
    while (copies.size() < 64) copies.emplace_back(::dup(log.get()));
    const std::vector<int> before = descriptors_from(0);
    inherited->tx_node.wake();
    inherited.reset();
    destroy(buffer);
    EXPECT(descriptors_from(0) == before);
    EXPECT(::lseek(log.get(), 0, SEEK_END) == 0);
    EXPECT(!own || carries_buffer(*own));
  }};
  child.join();
  CHECK(carries_buffer(*inherited, buffer, 1));
}

TEST_CASE(
    "a buffer whose descriptor the program closed is still sent, and harms no later owner of the number") {
  const bool reused_by_library = GENERATE(false, true);
  check_in_child([&] {
    Link link{Backend::of<ShmNode>()};
    const int number = Descriptor{::dup(STDERR_FILENO)}.get();
    hr::Buffer orphan = filled(link.tx_node, large, 1);
    checked(::close(number), "close");
    hr::Buffer heir;
    if (reused_by_library) {
      heir = filled(link.tx_node, large, 2);
    } else {
      EXPECT(::memfd_create("log", 0) == number);
      Child{[&](const Line&) {
        EXPECT(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(number))
                   .string()
                   .starts_with("/memfd:log"));
      }}.join();
    }
    EXPECT(carries_buffer(link, orphan, 1));
    destroy(orphan);
    EXPECT(::fcntl(number, F_GETFD) >= 0);
    EXPECT(!reused_by_library || carries_buffer(link, heir, 2));
  });
}

TEST_CASE("a limit on file size that is lowered later kills nothing") {
  Backend chosen = Backend::of<ShmTcpNode>();
  const ScratchFile trace;
  chosen.options.trace_file = trace.path();
  check_in_child([&] {
    {
      Link link{chosen};
      EXPECT(carries_buffer(link));
      limit_resource(RLIMIT_FSIZE, 4 * kib);
      for (int count = 0; count < 20; ++count) EXPECT(carries_buffer(link));
      EXPECT(contains(link.tx.stats().fallbacks.at(0).reason, "ulimit -f"));
    }
    limit_resource(RLIMIT_FSIZE, 0);
    Link link{chosen};
    EXPECT(carries_buffer(link));
    EXPECT(contains(link.tx.stats().fallbacks.at(0).reason, "ulimit -f"));
  });
}

#ifndef HEADRACE_SANITIZED
TEST_CASE("a buffer that passes a limit on memory names it") {
  const bool addresses = GENERATE(false, true);
  check_in_child([&] {
    hr::AnyNode node = daemon_backend(addresses).node();
    limit_resource(addresses ? RLIMIT_AS : RLIMIT_DATA,
                   status_bytes(addresses ? "VmSize" : "VmData") + 32 * mib);
    const Thrown error = thrown_by([&] { return node.allocate(64 * mib); });
    EXPECT(error.code == std::errc::not_enough_memory);
    EXPECT(contains(error.text, addresses ? "ulimit -v" : "ulimit -d"));
    EXPECT(node.allocate(16 * mib).size() == 16 * mib);
  });
}
#endif

}  // namespace
}  // namespace test
