#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::feed {

/// Gives a trainer's place among all of them, for `LoaderOptions`.
struct Rank {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
};

/// Reads the variables of torchrun, Open MPI, MVAPICH, MPICH or Slurm, in that order, since each may run
/// under a later one. With none, it is rank 0 of 1. Throws `Errc::bad_option` for values that make no sense,
/// or that show more trainers than those variables count.
/// No other thread may change the environment meanwhile.
[[nodiscard]] inline Rank rank_from_environment() {
  constexpr std::array<std::pair<const char*, const char*>, 6> launchers{{
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
      {"PMI_RANK", "PMI_SIZE"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
      {"SLURM_PROCID", "SLURM_NTASKS"},
  }};
  const auto read = [](const char* name) {
    const char* const value = std::getenv(name);
    return detail::trim(value != nullptr ? value : "");
  };
  const auto refuse = [&](const char* rank_name, const char* size_name) {
    return Error{Errc::bad_option, std::string{rank_name} + " is " + detail::in_quotes(read(rank_name)) +
                                       " and " + size_name + " is " + detail::in_quotes(read(size_name)) +
                                       "; they must be numbers, the first below the second"};
  };
  // A batch script is told of all its job's tasks, though it runs alone.
  const bool outside_srun = !read("SLURM_JOB_ID").empty() && read("SLURM_STEP_ID").empty();
  for (const auto& [rank_name, size_name] : launchers) {
    const std::string_view rank_text = read(rank_name);
    const std::string_view size_text = read(size_name);
    // Slurm has two names for the size, and leaves both out of a job that asked for no tasks.
    const bool slurm = std::string_view{rank_name} == "SLURM_PROCID";
    if (rank_text.empty() || (slurm && (size_text.empty() || outside_srun))) continue;
    const auto rank = detail::parse_number<std::uint32_t>(rank_text);
    const auto size = detail::parse_number<std::uint32_t>(size_text);
    if (!rank || !size || *rank >= *size) throw refuse(rank_name, size_name);
    // A launcher that sets no RANK, as Lightning's, has started several trainers as this one's one task.
    if (!read("WORLD_SIZE").empty() && detail::parse_number<std::uint32_t>(read("WORLD_SIZE")) != size) {
      throw Error{Errc::bad_option, "WORLD_SIZE is " + detail::in_quotes(read("WORLD_SIZE")) +
                                        ", but RANK is not set and " + size_name + " is " +
                                        detail::in_quotes(size_text) + "; set RANK, or unset WORLD_SIZE"};
    }
    return {*rank, *size};
  }
  // Otherwise every process of that world would train on all of the data, and none would notice.
  if (!read("WORLD_SIZE").empty() && read("WORLD_SIZE") != "1") throw refuse("RANK", "WORLD_SIZE");
  for (const char* const name : {"SLURM_PROCID", "PMIX_RANK"}) {
    if (detail::parse_number<std::uint32_t>(read(name)).value_or(0) == 0) continue;
    throw Error{Errc::bad_option, std::string{name} + " is " + detail::in_quotes(read(name)) +
                                      ", but no variable counts the ranks; set RANK and WORLD_SIZE"};
  }
  return {};
}

}  // namespace headrace::feed
