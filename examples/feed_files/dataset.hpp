// The files under a directory, as numbered samples. Nothing here touches the network.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <limits>
#include <span>
#include <system_error>
#include <vector>

#include "../stream_files/files.hpp"

namespace feed_files {

namespace fs = std::filesystem;
using stream_files::shown;

/// A sample is a file, or a piece of one that is larger than this. So any file fits through a small pool.
inline constexpr std::size_t largest_sample = std::size_t{64} << 10;

struct Sample {
  std::size_t file;
  std::uint64_t offset;
};

struct Dataset {
  std::vector<fs::path> files;
  std::vector<Sample> samples;

  /// Reads the file through, which also warms the page cache, or the first transport would be timed on the
  /// disk and the second not. A file that cannot be read is left out.
  std::error_code add(const fs::path& path) {
    std::ifstream file{path, std::ios::binary};
    if (!file.ignore(std::numeric_limits<std::streamsize>::max())) return {errno, std::generic_category()};
    const auto size = static_cast<std::uint64_t>(file.gcount());

    for (std::uint64_t offset = 0; offset == 0 || offset < size; offset += largest_sample)
      samples.push_back({files.size(), offset});
    files.push_back(path);
    return {};
  }

  const fs::path& path_of(std::uint64_t sample) const { return files[samples.at(sample).file]; }

  /// Gives the start of `into`, which must have room for the largest sample.
  std::span<std::uint8_t> read(std::uint64_t sample, std::span<std::uint8_t> into) const {
    std::ifstream file{path_of(sample), std::ios::binary};
    file.seekg(static_cast<std::streamoff>(samples[sample].offset));
    file.read(reinterpret_cast<char*>(into.data()), largest_sample);
    if (!file && !file.eof())
      throw std::system_error(errno, std::generic_category(), "cannot read " + shown(path_of(sample)));
    return into.first(static_cast<std::size_t>(file.gcount()));
  }
};

}  // namespace feed_files
