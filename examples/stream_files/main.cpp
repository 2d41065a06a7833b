// A worker process sends every file under a directory into a trainer process's pinned pool, once over each
// transport. The trainer checks each file against the one on disk.
//
//   stream_files [DIR]
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "files.hpp"
#include "transfer.hpp"

namespace stream_files {
namespace {

using namespace std::chrono_literals;

int report_failure(std::string_view who, const std::function<void()>& body) {
  try {
    body();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << who << ": " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

/// The second process. It does not outlast this object.
class Worker {
 public:
  explicit Worker(const std::function<void()>& body) {
    std::cout.flush();  // or the child would inherit what is buffered
    pid_ = fork();
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start the worker");
    if (pid_ == 0) std::_Exit(report_failure("stream_files: worker", body));
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_ = 0;
};

template <class Node>
Delivery stream(const Listing& listing) {
  Node node;
  hr::Pool pool{node.allocate(pool_size, hr::Memory::pinned)};
  hr::Listener listener = node.listen("127.0.0.1:0");
  const std::string address = listener.address();

  std::optional<hr::Channel> channel;
  const Worker worker{[&] {
    Node worker_node;  // the trainer's node is inert in a forked child
    hr::Channel to_trainer = worker_node.connect(address);
    send_files(worker_node, to_trainer, listing.files);
  }};
  channel = listener.try_accept(10s);
  if (!channel) throw std::runtime_error("the worker did not connect");

  const Delivery delivery = Trainer{*channel, pool}.receive_files(listing.files);

  const hr::ChannelStats stats = channel->stats();
  const double seconds = delivery.elapsed.count();
  const double megabytes = static_cast<double>(delivery.bytes) / 1e6;
  std::cout << std::fixed << std::setprecision(1) << stats.rails.front().transport << ": " << delivery.files
            << " files, " << megabytes << " MB, all equal to the disk's; " << seconds * 1e3 << " ms, "
            << megabytes / seconds << " MB/s (" << std::setprecision(0)
            << 100 * delivery.checking.count() / seconds << "% of the time went on checking)\n";
  for (const auto& fallback : stats.fallbacks) {
    std::cout << "     not in use: " << fallback.what << ": " << fallback.reason << '\n';
  }
  return delivery;
}

void warn(std::span<const Unreadable> unreadable) {
  for (const auto& [path, error] : unreadable) {
    std::cerr << "stream_files: not sent: " << shown(path) << ": " << error.message() << '\n';
  }
}

void run(const fs::path& root) {
  const Listing listing = list_files(root);
  warn(listing.unreadable);
  if (listing.files.empty()) throw std::runtime_error("there are no files under " + shown(root));

  std::cout << "Streaming " << listing.files.size() << " files under " << shown(root)
            << " from a worker process into a trainer's " << (pool_size >> 20) << " MiB pinned pool.\n";
  if (listing.skipped != 0) {
    std::cout << "Skipping " << listing.skipped << " special files, broken links or links to directories.\n";
  }
  std::cout << '\n' << std::flush;
  warm_cache(listing.files);
  stream<hr::Node<hr::Tcp>>(listing);
  const Delivery delivery = stream<hr::Node<hr::Shm>>(listing);
  warn(delivery.unreadable);
  if (delivery.files == 0) throw std::runtime_error("no file under " + shown(root) + " could be read");

  std::cout << "\nThe rates are end to end, from a warm page cache: the worker opens and reads each file,\n"
               "and the trainer does so again to check it. bench/throughput times the transports alone.\n";
}

}  // namespace
}  // namespace stream_files

int main(int argc, char** argv) {
  const char* const argument = argc > 1 ? argv[1] : "/usr/include";
  const bool help = ::strcasecmp(argument, "--help") == 0 || ::strcasecmp(argument, "-h") == 0;
  if (help || argc > 2) {
    (help ? std::cout : std::cerr) << "usage: stream_files [DIR]   (the default is /usr/include)\n";
    return help ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  return stream_files::report_failure("stream_files", [&] { stream_files::run(argument); });
}
