// Whether the lasting actors' memory and descriptors are flat.
#pragma once

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <vector>

#include "soak/crew.hpp"

namespace test::soak {

class Gauges {
 public:
  enum class When { early, late };

  void sample(const Crew& crew, When when) {
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      if (!actors[actor].lasting) continue;
      const std::string folder = "/proc/" + std::to_string(crew.pid(actor));
      std::uint64_t pages = 0;
      std::ifstream{folder + "/statm"} >> pages >> pages;
      std::uint64_t mappings = 0;
      std::ifstream maps{folder + "/maps"};
      for (std::string line; std::getline(maps, line);) ++mappings;
      const auto descriptors = std::distance(std::filesystem::directory_iterator{folder + "/fd"}, {});
      const std::array<std::uint64_t, kinds.size()> values{
          pages * static_cast<std::uint64_t>(::getpagesize()) / 1024, board->actor[actor].heap / 1024,
          mappings, static_cast<std::uint64_t>(descriptors)};
      for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        Series& series = series_[actor][kind];
        std::vector<std::uint64_t>& sorted = when == When::early ? series.early : series.late;
        sorted.insert(std::ranges::upper_bound(sorted, values[kind]), values[kind]);
      }
    }
  }

  // Channels come and go, so all of these swing. A leak lifts the late low above the early high.
  void check() const {
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        const auto& [early, late] = series_[actor][kind];
        if (early.empty() || late.empty() || late.front() <= early.back() + kinds[kind].slack) continue;
        throw Violation{std::string{actors[actor].name} + " is not flat: " + kinds[kind].name +
                        " rose from " + std::to_string(early.back()) + " to " + std::to_string(late.front())};
      }
    }
  }

  void print() const {
    std::printf("%-20s", "median early, late");
    for (const Kind& kind : kinds) std::printf("%18s", kind.name);
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      if (!actors[actor].lasting) continue;
      std::printf("\n%-20s", actors[actor].name);
      for (const Series& series : series_[actor])
        std::printf("%18s", (median(series.early) + ", " + median(series.late)).c_str());
    }
    std::printf("\n");
  }

 private:
  struct Kind {
    const char* name;
    std::uint64_t slack;
  };

  struct Series {
    std::vector<std::uint64_t> early;
    std::vector<std::uint64_t> late;
  };

  // The resident size counts the peers' memory that Shm has touched, so the heap is the finer gauge.
  static constexpr std::array<Kind, 4> kinds{
      {{"resident KiB", 32 << 10}, {"heap KiB", 6 << 10}, {"mappings", 32}, {"descriptors", 12}}};

  static std::string median(const std::vector<std::uint64_t>& sorted) {
    return sorted.empty() ? "-" : std::to_string(sorted[sorted.size() / 2]);
  }

  std::array<std::array<Series, kinds.size()>, actors.size()> series_;
};

}  // namespace test::soak
