#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/process.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail {

/// The time by the clock that stamps files. Forked children inherit it, and so count as the same run.
struct ProgramStart {
  static constexpr const char* process_key = "ProgramStart 1";
  static constexpr std::uint64_t process_abi = any_abi;

  ProgramStart() noexcept { ::clock_gettime(CLOCK_REALTIME_COARSE, &time); }
  timespec time{};
};

/// The first module notes the time for all, or a later one would take this run's trace for an old one.
HEADRACE_ON_LOAD void note_program_start() noexcept { process_wide<ProgramStart>(); }

/// A Chrome trace in the JSON array format, to which any number of nodes and processes append. It is valid
/// JSON after each append, so it can be opened while the program hangs or after it was killed. No call waits
/// long for another process, which may be stopped while it holds the lock.
class TraceFile {
 public:
  enum class Outcome : std::uint8_t { written, busy, failed };

  /// A file that would pass this size is renamed to PATH.old, and a new one is begun.
  static constexpr std::size_t default_max_size = 256 * mib;

  /// Empties a trace that an earlier run left. Throws if the file cannot be written or holds something else.
  explicit TraceFile(std::string path, std::size_t max_size = default_max_size)
      : path_{std::move(path)}, max_size_{max_size} {
    open();
    // The program may change its directory later.
    if (char resolved[PATH_MAX]; ::realpath(path_.c_str(), resolved) != nullptr) path_ = resolved;
  }

  /// Each event starts with its separating comma. `names` are the metadata events that every file needs.
  Outcome append(std::string_view events, std::string_view names, std::chrono::milliseconds patience) {
    const std::size_t max_size = std::min(max_size_, file_size_limit());
    if (header.size() + names.size() + events.size() + trailer.size() > max_size) return Outcome::failed;
    // The second try is on the file that replaces a full one.
    for (int tries = 0; tries < 3; ++tries) {
      if (!lock(writer_byte, F_WRLCK, patience)) return Outcome::busy;
      const struct stat opened = status();
      const std::size_t size = drop_torn_event(static_cast<std::size_t>(opened.st_size));
      struct stat named{};
      if (::stat(path_.c_str(), &named) == 0 && named.st_ino == opened.st_ino) {
        if (std::max(size, header.size() + trailer.size()) + names.size() + events.size() <= max_size) {
          const bool written = write(size, events, names);
          lock(writer_byte, F_UNLCK, {});
          return written ? Outcome::written : Outcome::failed;
        }
        static_cast<void>(std::rename(path_.c_str(), (path_ + ".old").c_str()));
      }
      lock(writer_byte, F_UNLCK, {});
      try {
        open();
      } catch (const Error&) {
        break;
      }
    }
    return Outcome::failed;
  }

 private:
  static constexpr std::string_view signature = R"([{"ph":"M","pid":0,"name":"headrace-trace/)";
  static constexpr std::string_view header = R"([{"ph":"M","pid":0,"name":"headrace-trace/1","args":{}})";
  static constexpr std::string_view trailer = "\n]\n";
  /// The tracer shortens each text, so an event is far below this.
  static constexpr std::size_t max_event_size = 64 * kib;

  /// Every user of the file holds a shared lock on the first of these bytes. An append locks the second.
  static constexpr off_t user_byte = 0;
  static constexpr off_t writer_byte = 1;

  void open() {
    const std::string name = "the trace file " + in_quotes(path_);
    Fd file =
        Fd::open([&] { return ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666); });
    if (!file) throw system_failure("cannot open " + name);
    struct stat found{};
    if (::fstat(file.get(), &found) != 0 || !S_ISREG(found.st_mode))
      throw Error{Errc::bad_option, name + " is not a regular file"};
    std::string start(signature.size(), '\0');
    if (::pread(file.get(), start.data(), start.size(), 0) != 0 && start != signature)
      throw Error{Errc::bad_option, name + " holds something other than a trace; remove it, or name another"};
    file_ = std::move(file);
    has_names_ = false;
    if (lock(user_byte, F_WRLCK, {}) && written_before_start() && ::ftruncate(file_.get(), 0) != 0)
      throw system_failure("cannot empty " + name);
    lock(user_byte, F_RDLCK, std::chrono::milliseconds{100});
  }

  [[nodiscard]] struct stat status() const noexcept {
    struct stat found{};
    ::fstat(file_.get(), &found);
    return found;
  }

  [[nodiscard]] bool written_before_start() const noexcept {
    const timespec written = status().st_mtim;
    const timespec& start = process_wide<ProgramStart>().time;
    return std::pair{written.tv_sec, written.tv_nsec} < std::pair{start.tv_sec, start.tv_nsec};
  }

  bool lock(off_t byte, short type, std::chrono::milliseconds patience) noexcept {
    struct flock range{};
    range.l_type = type;
    range.l_start = byte;
    range.l_len = 1;
    for (; ::fcntl(file_.get(), F_OFD_SETLK, &range) != 0; --patience) {
      // A file system without locks still serves one writer.
      if (errno != EAGAIN && errno != EACCES) return true;
      if (patience.count() == 0) return false;
      ::usleep(1000);
    }
    return true;
  }

  /// A process that is killed inside an append leaves part of an event and no trailer, and a viewer would
  /// ignore all that follows. This cuts the file back to its last whole event, and gives the new size.
  std::size_t drop_torn_event(std::size_t size) {
    if (size == 0 || read_end(size, trailer.size()) == trailer) return size;
    // Text in an event has no line ends, so this comes only between events.
    const std::string end = read_end(size, max_event_size);
    const std::size_t separator = end.rfind(",\n{");
    const std::size_t kept = separator == std::string::npos ? 0 : size - end.size() + separator;
    if (::ftruncate(file_.get(), static_cast<off_t>(kept)) != 0) return size;
    return kept != 0 && put(trailer, static_cast<off_t>(kept)) ? kept + trailer.size() : 0;
  }

  /// Gives the last `most` bytes of a file of this size.
  [[nodiscard]] std::string read_end(std::size_t size, std::size_t most) const {
    std::string end(std::min(size, most), '\0');
    if (::pread(file_.get(), end.data(), end.size(), static_cast<off_t>(size - end.size())) < 0) end.clear();
    return end;
  }

  /// Writes over the trailer of a file of this size. A failed write leaves the file as it was.
  bool write(std::size_t size, std::string_view events, std::string_view names) {
    const bool empty = size < header.size() + trailer.size();
    const auto offset = static_cast<off_t>(empty ? 0 : size - trailer.size());
    std::string text{empty ? header : ""};
    text.append(has_names_ && !empty ? "" : names).append(events).append(trailer);
    if (put(text, offset)) {
      has_names_ = true;
      return true;
    }
    if (::ftruncate(file_.get(), static_cast<off_t>(size)) == 0 && !empty) put(trailer, offset);
    return false;
  }

  bool put(std::string_view text, off_t offset) noexcept {
    // A process with a higher limit may have written the rest of the file.
    if (static_cast<std::size_t>(offset) + text.size() > file_size_limit()) return false;
    return ::pwrite(file_.get(), text.data(), text.size(), offset) == static_cast<ssize_t>(text.size());
  }

  std::string path_;
  std::size_t max_size_;
  Fd file_;
  bool has_names_ = false;
};

}  // namespace headrace::detail
