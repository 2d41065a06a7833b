#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "headrace/memory/device.hpp"

namespace headrace::detail {

/// Holds the peer's device allocations, by the keys that it gave them, and their mappings here.
class IpcImports {
 public:
  /// With this reason for a refusal, the peer describes its allocations again for the next transfer.
  static constexpr std::string_view unknown_allocation = "an allocation is not known here";

  enum class Lifetime : std::uint8_t { one_offer, until_forgotten };

  /// Each device opens the handle when it first needs it.
  void add_handle(std::uint64_t key, const IpcHandle& handle, Lifetime lifetime) {
    Source* const source = add(key);
    if (source == nullptr) return;
    source->handle = handle;
    if (lifetime == Lifetime::one_offer) for_one_offer_.insert(key);
  }

  /// Virtual memory is mapped at once, since keeping a descriptor for each mapping would use them all up.
  void add_descriptor(std::uint64_t key, const Fd& file, std::size_t size, Device& device) {
    Source* const source = file ? add(key) : nullptr;
    if (source == nullptr || source->mappings.contains(&device)) return;
    try {
      source->mappings.emplace(&device, device.import_descriptor(file, size));
    } catch (const Error& error) {
      source->failure = error.what();
    }
  }

  /// It throws to say why the allocation cannot be mapped.
  const DeviceMemory& map(std::uint64_t key, Device& device) {
    const auto found = sources_.find(key);
    if (found == sources_.end()) {
      if (sources_.size() >= max_sources)
        throw Error{Errc::bad_size, "too many buffers are mapped; use a Pool"};
      throw Error{Errc::gpu_failure, std::string{unknown_allocation}};
    }
    Source& source = found->second;
    if (const auto known = source.mappings.find(&device); known != source.mappings.end())
      return known->second;
    if (!source.handle)
      throw Error{Errc::gpu_failure,
                  source.failure.empty() ? std::string{unknown_allocation} : source.failure};
    return source.mappings.emplace(&device, device.import_ipc(*source.handle)).first->second;
  }

  // A mapping closes once no copy holds it either.

  void forget(std::uint64_t key) noexcept {
    sources_.erase(key);
    for_one_offer_.erase(key);
  }

  void end_offer() noexcept {
    while (!for_one_offer_.empty()) forget(*for_one_offer_.begin());
  }

  void clear() noexcept {
    sources_.clear();
    for_one_offer_.clear();
  }

 private:
  /// PyTorch maps its expandable segments 20 MiB at a time, so this covers 320 GiB of those.
  static constexpr std::size_t max_sources = 16384;

  struct Source {
    std::optional<IpcHandle> handle;
    /// This says why virtual memory could not be mapped.
    std::string failure;
    std::map<const Device*, DeviceMemory> mappings;
  };

  /// It gives null if there are too many.
  Source* add(std::uint64_t key) {
    return sources_.size() < max_sources || sources_.contains(key) ? &sources_[key] : nullptr;
  }

  std::map<std::uint64_t, Source> sources_;
  std::set<std::uint64_t> for_one_offer_;
};

}  // namespace headrace::detail
