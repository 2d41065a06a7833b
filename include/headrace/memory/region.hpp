#pragma once

#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/process.hpp"
#include "headrace/core/random.hpp"
#include "headrace/memory/device.hpp"
#include "headrace/memory/kind.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/pinning.hpp"

namespace headrace::detail {

/// A region calls this when it is destroyed, on whichever thread drops it, before it frees its memory.
struct RegionWatcher {
  void (*on_release)(RegionWatcher& self, std::uint64_t region) noexcept;
};

/// These counts cover the regions of all modules.
struct RegionCounts {
  static constexpr const char* process_key = "RegionCounts 1";
  static constexpr std::uint64_t process_abi = any_abi;

  /// Ids start at a random number above 2^63, so they also miss those of a release that shares no counter
  /// with this one. A cache that met one id twice would send another buffer's bytes.
  std::atomic<std::uint64_t> next_id{make_secret()[0] >> 2 | std::uint64_t{1} << 63};
  std::atomic<std::size_t> memfds{0};
};

/// A region is one allocation or adopted range, and the unit that transports register. Any thread may use it.
class Region {
 public:
  /// Smaller allocations are not worth a descriptor and a mapping in the peer.
  static constexpr std::size_t min_shared_size = 16 * kib;
  /// Stands for the NUMA node of memory that has no single one.
  static constexpr int no_numa_node = -1;

  /// With `shareable`, it is backed by a sealed memfd if one can be spared, to which peers get `access`.
  static std::unique_ptr<Region> allocate(std::size_t size, Memory memory, bool shareable,
                                          PeerAccess access = PeerAccess::read) {
    if (const auto device = device_index_of(memory))
      return on_device(memory, require_device_runtime().allocate(*device, size));
    // A memfd of any size can be made, and would only get the process killed when touched.
    struct sysinfo machine{};
    if (::sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram + machine.totalswap) {
      throw system_failure("cannot allocate " + format_size(size), ENOMEM);
    }
    std::unique_ptr<Region> region{new Region{memory}};
    if (size == 0) return region;
    const std::size_t mapped = round_up(size, page_size());
    if (!shareable) {
      region->unshared_reason_ = "its node has no Shm";
    } else if (size < min_shared_size) {
      region->unshared_reason_ = "it is a buffer under 16 KiB";
    } else {
      region->unshared_reason_ = "buffers hold a quarter of `ulimit -n` already; use a Pool";
      region->back_with_memfd(mapped, access);
    }
    if (!region->mapping_) region->mapping_ = Mapping::anonymous(mapped);
    region->bind_and_pin(region->mapping_.bytes().first(size));
    return region;
  }

  static std::unique_ptr<Region> adopt(Bytes bytes, Memory memory) {
    if (const auto device = device_index_of(memory))
      return on_device(memory, require_device_runtime().adopt(*device, bytes));
    DeviceRuntime* const runtime = find_device_runtime();
    if (runtime != nullptr && !bytes.empty()) runtime->require_host(bytes);
    std::unique_ptr<Region> region{new Region{memory}};
    region->unshared_reason_ = "it is adopted memory";
    if (!bytes.empty()) region->bind_and_pin(bytes);
    return region;
  }

  /// Wraps a peer's memory that is mapped here.
  static std::unique_ptr<Region> view(Mapping mapping, PeerAccess access = PeerAccess::read) {
    std::unique_ptr<Region> region{new Region{Memory::host}};
    region->is_view_ = true;
    region->peer_access_ = access;
    region->unshared_reason_ = "it is another process's memory";
    region->bytes_ = mapping.bytes();
    region->mapping_ = std::move(mapping);
    return region;
  }

  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  ~Region() {
    if (file_) memfd_count().fetch_sub(1, std::memory_order_relaxed);
    if (fork_detector_.forked()) return;
    for (const auto& weak : watchers_) {
      if (const auto watcher = weak.lock()) watcher->on_release(*watcher, id_);
    }
  }

  /// An id is never reused, unlike an address, and so it is the only safe key for a registration.
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  [[nodiscard]] Bytes bytes() const noexcept { return bytes_; }
  [[nodiscard]] Memory memory() const noexcept { return memory_; }
  /// Returns null for host memory.
  [[nodiscard]] Device* device() const noexcept { return device_.get(); }
  /// Keeps device memory past the region, if need be. It is empty for adopted memory that has no owner here.
  [[nodiscard]] const KeepAlive& allocation() const noexcept { return allocation_ ? allocation_ : owner_; }
  [[nodiscard]] bool shared() const noexcept { return file_ && !fork_detector_.forked(); }
  /// If the region is `shared`, this memfd holds it from offset 0.
  [[nodiscard]] const Fd& file() const noexcept { return file_; }
  /// If the region is `shared`, its mapping has pages of this size.
  [[nodiscard]] std::size_t file_page_size() const noexcept { return file_page_size_; }
  /// Says what peers may do with a region that is `shared`, or what this process may do with a view.
  [[nodiscard]] PeerAccess peer_access() const noexcept { return peer_access_; }
  [[nodiscard]] const char* unshared_reason() const noexcept { return unshared_reason_; }
  /// The text must be a literal.
  void set_unshared_reason(const char* reason) noexcept { unshared_reason_ = reason; }

  /// These two keep what `numa_node_of` has found, so that the kernel is asked once.
  [[nodiscard]] std::optional<int> found_numa_node() const noexcept {
    const int node = found_numa_node_.load(std::memory_order_relaxed);
    return node >= no_numa_node ? std::optional{node} : std::nullopt;
  }
  void set_found_numa_node(int node) noexcept { found_numa_node_.store(node, std::memory_order_relaxed); }

  /// Keeps `owner`, and releases it after everything else.
  void keep(KeepAlive owner) noexcept { owner_ = std::move(owner); }

  /// Hands pinned memory to the device runtime, once, and returns what `DeviceRuntime::pin` gave. The module
  /// that brings the runtime may be loaded after the region is made.
  KeepAlive device_pin() {
    if (fork_detector_.forked()) return device_pin_;
    DeviceRuntime* const runtime = find_device_runtime();
    const std::lock_guard lock{mutex_};
    if (!device_pin_ && runtime != nullptr && !bytes_.empty()) device_pin_ = runtime->pin(bytes_);
    return device_pin_;
  }

  /// Makes host memory pinned by registering it with the GPU driver, which `ulimit -l` does not limit. Only
  /// the first `size` bytes are sure to be, since registering a page makes it resident. No other thread and
  /// no GPU may be using the region. Returns false if the process has no context or the driver refuses.
  bool pin_in_place(std::size_t size) {
    if (size <= pinned_in_place_) return true;
    PinningRuntime* const runtime = find_pinning_runtime();
    if (runtime == nullptr) return false;
    // The driver refuses a range that overlaps another.
    device_pin_.reset();
    pinned_in_place_ = 0;
    const Bytes range = bytes_.first(std::min(round_up(size + size / 8, page_size()), bytes_.size()));
    try {
      device_pin_ = runtime->pin_now(range);
    } catch (const Error&) {
      return false;
    }
    pinned_in_place_ = range.size();
    memory_ = Memory::pinned;
    return true;
  }

  /// Gives the whole pages of `part` back to the system, if they are the library's private memory or a
  /// writable view. It spares memory that a device may have registered, since the device would go on using
  /// the old pages. Returns whether it gave any.
  bool discard(Bytes part) {
    const Bytes pages = pages_within(part);
    if (pages.empty() || !mapping_ || file_ || memory_.is_pinned() || fork_detector_.forked()) return false;
    // A transport watches a region before it registers it.
    const std::lock_guard lock{mutex_};
    if (!watchers_.empty()) return false;
    if (is_view_)
      return peer_access_ == PeerAccess::write && ::madvise(pages.data(), pages.size(), MADV_REMOVE) == 0;
    // Otherwise the kernel would in time fill the gaps again, to make huge pages.
    ::madvise(mapping_.data(), mapping_.bytes().size(), MADV_NOHUGEPAGE);
    return ::madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
  }

  void watch(std::weak_ptr<RegionWatcher> watcher) {
    const std::lock_guard lock{mutex_};
    // Expired watchers are erased only now and then, since one buffer may go to thousands of peers.
    if (watchers_.size() == watchers_.capacity()) {
      std::erase_if(watchers_, [](const auto& weak) { return weak.expired(); });
      watchers_.reserve(2 * watchers_.size());
    }
    watchers_.push_back(std::move(watcher));
  }

 private:
  explicit Region(Memory memory)
      : id_{process_wide<RegionCounts>().next_id.fetch_add(1, std::memory_order_relaxed)}, memory_{memory} {}

  static std::optional<int> device_index_of(Memory memory) {
    if (memory.cuda_device() && memory.numa_node())
      throw Error{Errc::wrong_memory, "CUDA memory cannot be bound to a NUMA node"};
    return memory.cuda_device();
  }

  static std::unique_ptr<Region> on_device(Memory memory, DeviceMemory found) {
    std::unique_ptr<Region> region{new Region{memory}};
    region->bytes_ = found.bytes;
    region->device_ = std::move(found.device);
    region->allocation_ = std::move(found.owner);
    return region;
  }

  static std::atomic<std::size_t>& memfd_count() { return process_wide<RegionCounts>().memfds; }

  void back_with_memfd(std::size_t size, PeerAccess access) {
    if (memfd_count().load(std::memory_order_relaxed) >= descriptor_limit() / 4) return;
    SealedMemory sealed = SealedMemory::create(size, access);
    unshared_reason_ = sealed            ? "it was inherited through fork"
                       : errno == EFBIG  ? "it is larger than `ulimit -f`"
                       : errno == EMFILE ? "`ulimit -n` left no descriptor for it"
                                         : "no memfd could be made for it";
    if (!sealed) return;
    memfd_count().fetch_add(1, std::memory_order_relaxed);
    mapping_ = std::move(sealed.mapping);
    file_ = std::move(sealed.file);
    file_page_size_ = sealed.page;
    peer_access_ = access;
  }

  void bind_and_pin(Bytes bytes) {
    bytes_ = bytes;
    if (const auto node = memory_.numa_node()) bind_to_numa_node(bytes, *node);
    if (!memory_.is_pinned()) return;
    page_lock_.lock(bytes);
    device_pin();
  }

  std::uint64_t id_;
  Memory memory_;
  Bytes bytes_;
  const char* unshared_reason_ = "";
  ForkDetector fork_detector_;
  KeepAlive owner_;
  std::shared_ptr<Device> device_;
  KeepAlive allocation_;
  Mapping mapping_;
  Fd file_;
  std::size_t file_page_size_ = 0;
  PeerAccess peer_access_ = PeerAccess::read;
  bool is_view_ = false;
  PageLock page_lock_;
  KeepAlive device_pin_;
  std::size_t pinned_in_place_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<RegionWatcher>> watchers_;
  std::atomic<int> found_numa_node_{no_numa_node - 1};
};

}  // namespace headrace::detail
