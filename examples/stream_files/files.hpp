// Finding and reading the files. Nothing here touches the network.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace stream_files {

namespace fs = std::filesystem;

/// A path in quotes, with control characters masked so that it stays on one line.
inline std::string shown(const fs::path& path) {
  std::string text = path.string();
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return "'" + text + "'";
}

struct Unreadable {
  fs::path path;
  std::error_code error;
};

struct Listing {
  /// Regular files, and links to them.
  std::vector<fs::path> files;
  /// Broken links, devices, pipes, sockets, and links to directories, which could loop.
  std::size_t skipped = 0;
  std::vector<Unreadable> unreadable;
};

/// Throws if `root` itself cannot be listed.
inline Listing list_files(const fs::path& root) {
  Listing listing;
  std::vector<fs::path> pending{root};
  while (!pending.empty()) {
    const fs::path directory = std::move(pending.back());
    pending.pop_back();

    std::error_code error;
    for (fs::directory_iterator entry{directory, error}; !error && entry != end(entry);
         entry.increment(error)) {
      std::error_code unknown;
      if (fs::is_directory(entry->symlink_status(unknown))) {
        pending.push_back(entry->path());
      } else if (fs::is_regular_file(entry->status(unknown))) {
        listing.files.push_back(entry->path());
      } else if (unknown == std::errc::permission_denied) {
        listing.unreadable.push_back({entry->path(), unknown});
      } else {
        ++listing.skipped;
      }
    }
    if (error && directory == root) throw std::system_error(error, "cannot list " + shown(root));
    if (error) listing.unreadable.push_back({directory, error});
  }
  std::ranges::sort(listing.files);
  return listing;
}

class File {
 public:
  explicit File(const fs::path& path) : stream_{std::fopen(path.c_str(), "rb")} {
    if (!stream_) error_ = {errno, std::generic_category()};
  }

  /// Gives fewer bytes than fit only at the end of the file, or after an error.
  std::size_t read(std::span<std::byte> into) {
    if (error_) return 0;
    const std::size_t size = std::fread(into.data(), 1, into.size(), stream_.get());
    if (std::ferror(stream_.get()) != 0) error_ = {errno, std::generic_category()};
    return size;
  }

  std::error_code error() const { return error_; }

 private:
  struct Close {
    void operator()(std::FILE* stream) const { std::fclose(stream); }
  };

  std::unique_ptr<std::FILE, Close> stream_;
  std::error_code error_;
};

/// Brings the files into the page cache, or the first transport would be timed on the disk and the second
/// not.
inline void warm_cache(std::span<const fs::path> files) {
  std::vector<std::byte> scratch(std::size_t{1} << 20);
  for (const fs::path& path : files) {
    File file{path};
    while (file.read(scratch) == scratch.size()) {
    }
  }
}

}  // namespace stream_files
