#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "headrace/channel/rails/rail_set.hpp"
#include "headrace/memory/region_cache.hpp"

namespace headrace::detail {

/// Tells the peer where sources lie in device memory, and keeps track of the allocations that it may have
/// mapped. An allocation is shared for as long as any region in it is, so the tensors of one block share one
/// mapping.
class IpcExports {
 public:
  IpcExports(NodeImpl& node, RailSet& rails, bool peer_takes_lists) noexcept
      : node_{node}, rails_{rails}, peer_takes_lists_{peer_takes_lists} {}

  /// Posts the frames that offer the op's source. If it cannot, it gives the reason, which lasts until the
  /// next call.
  std::string_view offer(const Op& op) {
    try {
      refusal_ = make_plan(op);
      if (refusal_.empty()) refusal_ = post(op);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
    // This comes last, so that an allocation passes from a region that was freed to one that is new.
    if (!sweep_.running() || watched_.has_released()) sweep();
    return refusal_;
  }

  /// Records that the peer cannot map the op's source.
  void on_refused(const Op& op, const std::string& reason) {
    for_each_export(op, [&](Export& shared) { shared.refusal = reason; });
  }

  /// Records that the peer must be told again of the allocations of the op's source.
  void on_unknown(const Op& op) {
    for_each_export(op, [](Export& shared) { shared.state = std::min(shared.state, State::offered); });
  }

  /// It gives false if the peer was not asked to forget this allocation.
  bool on_forgotten(std::uint64_t key) {
    const auto found = forgetting_.find(key);
    if (found == forgetting_.end()) return false;
    forgetting_.erase(found);
    return true;
  }

 private:
  /// Opening a handle takes about as long as staging this much.
  static constexpr std::size_t least_size_for_each_open = 1 * mib;
  /// With an offer of `max_ipc_ranges`, this stays below what a channel allows its frames to take.
  static constexpr std::size_t max_backlog = 8 * mib;

  enum class State : std::uint8_t {
    unshared,
    /// The peer may have a mapping.
    offered,
    /// The peer can also find the allocation by its key alone.
    described,
  };

  struct Export {
    std::shared_ptr<Device> device;
    DeviceAllocation allocation;
    std::uint64_t key = 0;
    /// The peer may keep its mapping between transfers. An importer must close an ordinary allocation before
    /// its owner frees it, so that takes a region which can keep its memory alive.
    bool lasting = false;
    State state = State::unshared;
    std::size_t regions = 0;
    std::uint64_t last_plan = 0;
    std::uint64_t described_in_plan = 0;
    std::optional<IpcHandle> handle;
    std::string refusal;
  };

  /// This holds an allocation's address and id, and whether its export is lasting.
  using Identity = std::tuple<const std::byte*, std::uint64_t, bool>;

  /// This outlives its region until the next sweep.
  struct Holder {
    KeepAlive memory;
    std::set<Identity> exports;
  };

  /// This holds a region's id, and the address at which one of its allocations ends.
  using Place = std::pair<std::uint64_t, const std::byte*>;

  /// Describes the offer that is being made. It is a member only so that its storage is kept.
  struct Plan {
    std::uint64_t number = 0;
    std::vector<IpcRange> ranges;
    /// This is sorted by place.
    std::vector<std::pair<Place, Export*>> exports;
    /// This counts the allocations that the peer must open for this transfer alone.
    std::size_t opens = 0;
  };

  struct Watched {};

  /// This and `post` give the reason why they cannot, or else nothing.
  std::string_view make_plan(const Op& op) {
    ++plan_.number;
    plan_.ranges.clear();
    plan_.exports.clear();
    plan_.opens = 0;
    for (std::uint64_t done = 0; done < op.size;) {
      const Piece piece = op.memory.at(done, op.size - done);
      if (piece.device() == nullptr) return "some of the source is host memory";
      if (plan_.ranges.size() == max_ipc_ranges) return "the source has more than 262,144 pieces";
      const Export& shared = find_export(piece);
      if (!shared.refusal.empty()) return shared.refusal;
      const Bytes whole = shared.allocation.bytes;
      const auto offset = static_cast<std::uint64_t>(piece.data - whole.data());
      plan_.ranges.push_back(
          {shared.key, offset, std::min<std::uint64_t>(piece.size, whole.size() - offset)});
      done += plan_.ranges.back().size;
    }
    if (op.size < plan_.opens * least_size_for_each_open)
      return "adopted memory goes by IPC from 1 MiB for each allocation";
    return {};
  }

  /// Each transfer asks the driver again, since an allocator may put other memory at a live tensor's address.
  Export& find_export(const Piece& piece) {
    Region& region = *piece.region();
    const Place place{region.id(), piece.data};
    const auto known = std::ranges::upper_bound(plan_.exports, place, {}, &std::pair<Place, Export*>::first);
    if (known != plan_.exports.end() && known->first.first == region.id() &&
        known->second->allocation.bytes.data() <= piece.data)
      return *known->second;

    DeviceAllocation allocation = piece.device()->find_allocation(piece.data);
    const bool lasting = region.allocation() || allocation.virtual_memory;
    const Identity identity{allocation.bytes.data(), allocation.id, lasting};
    const auto [at, added] = exports_.try_emplace(identity);
    Export& shared = at->second;
    if (added) {
      ++last_key_;
      shared.device = piece.device()->shared_from_this();
      shared.allocation = std::move(allocation);
      shared.key = last_key_;
      shared.lasting = lasting;
    }
    if (Holder& holder = holder_of(region); !holder.exports.contains(identity)) {
      release_replaced(holder, shared.allocation.bytes.data());
      holder.exports.insert(identity);
      ++shared.regions;
    }
    const Bytes whole = shared.allocation.bytes;
    plan_.exports.emplace(known, Place{region.id(), whole.data() + whole.size()}, &shared);
    if (!lasting && shared.last_plan != plan_.number) ++plan_.opens;
    shared.last_plan = plan_.number;
    return shared;
  }

  Holder& holder_of(Region& region) {
    const auto [at, added] = holders_.try_emplace(region.id());
    if (added) {
      at->second.memory = region.allocation();
      watched_.insert(region, std::make_unique<Watched>());
    }
    return at->second;
  }

  /// Lets go of what used to lie at this address. Both ends would otherwise keep that memory from the GPU for
  /// as long as the region lives.
  void release_replaced(Holder& holder, const std::byte* address) {
    auto at = holder.exports.lower_bound({address, 0, false});
    for (; at != holder.exports.end() && std::get<0>(*at) == address; at = holder.exports.erase(at))
      release(*at, holder.memory);
  }

  /// Records that one region less lies in the allocation. `memory` is that region's.
  void release(const Identity& identity, const KeepAlive& memory) {
    Export& shared = exports_.at(identity);
    --shared.regions;
    if (shared.regions != 0) return;
    forget(shared, memory);
    exports_.erase(identity);
  }

  std::string_view post(const Op& op) {
    Export& first = *plan_.exports.begin()->second;
    if (plan_.ranges.size() == 1 && !first.allocation.virtual_memory) {
      const IpcOffer offer{handle_of(first), plan_.ranges.front().offset, first.lasting ? first.key : 0};
      rails_.post(frame_header(FrameType::ipc_offer, op.id), bytes_of(offer));
      if (first.lasting) first.state = std::max(first.state, State::offered);
      return {};
    }
    if (!peer_takes_lists_)
      return "the peer's release takes no lists and no virtual memory by IPC; upgrade it";
    if (rails_.backlog_bytes() > max_backlog) return "the peer has yet to read earlier offers";
    for (const auto& [place, shared] : plan_.exports) {
      if (!is_described(*shared) && !describe(op, *shared))
        return "the source had more new mappings of virtual memory than can be passed at once";
    }
    for (std::span<const IpcRange> left = plan_.ranges; !left.empty();) {
      const auto next = left.first(std::min(left.size(), rails_.eager_limit() / sizeof(IpcRange)));
      rails_.post(frame_header(FrameType::ipc_ranges, op.id), std::as_bytes(next));
      left = left.subspan(next.size());
    }
    return {};
  }

  [[nodiscard]] bool is_described(const Export& shared) const noexcept {
    return shared.state == State::described || shared.described_in_plan == plan_.number;
  }

  /// It gives false if the rail has no room for another descriptor.
  bool describe(const Op& op, Export& shared) {
    IpcAllocation description{{}, shared.key, 0, shared.lasting ? 1U : 0U};
    if (shared.allocation.virtual_memory) {
      const Fd file =
          keep_refusal(shared, [&] { return shared.device->export_descriptor(shared.allocation); });
      if (!rails_.primary()->send_descriptor(shared.key, file)) return false;
      description.virtual_size = shared.allocation.bytes.size();
    } else {
      description.handle = handle_of(shared);
    }
    rails_.post(frame_header(FrameType::ipc_allocation, op.id), bytes_of(description));
    shared.described_in_plan = plan_.number;
    if (shared.lasting) shared.state = State::described;
    return true;
  }

  static IpcHandle handle_of(Export& shared) {
    if (!shared.handle)
      shared.handle = keep_refusal(shared, [&] { return shared.device->export_ipc(shared.allocation); });
    return *shared.handle;
  }

  /// A driver that refuses to export an allocation is not asked again.
  template <class Call>
  static std::invoke_result_t<Call> keep_refusal(Export& shared, Call call) {
    try {
      return call();
    } catch (const Error& error) {
      shared.refusal = error.what();
      throw;
    }
  }

  template <class Visit>
  void for_each_export(const Op& op, Visit visit) {
    std::set<std::uint64_t> regions;
    op.memory.all_of(0, op.size, [&](const Piece& piece) {
      regions.insert(piece.region()->id());
      return true;
    });
    for (const std::uint64_t region : regions) {
      for (const Identity& identity : holders_.at(region).exports) visit(exports_.at(identity));
    }
  }

  /// Has the peer close its mapping, and keeps `memory` until it has.
  void forget(Export& shared, const KeepAlive& memory) {
    if (shared.state == State::unshared) return;
    shared.state = State::unshared;
    forgetting_.emplace(shared.key, memory);
    rails_.post(frame_header(FrameType::ipc_forget, shared.key));
  }

  /// Looks for regions that were freed. That happens on any thread, and wakes nobody.
  void sweep() {
    // A tensor's deleter may free another region, so none may run under the cache's lock.
    std::vector<std::uint64_t> freed;
    watched_.sweep([&](std::uint64_t region) {
      freed.push_back(region);
      return true;
    });
    for (const std::uint64_t region : freed) {
      const Holder holder = std::move(holders_.extract(region).mapped());
      for (const Identity& identity : holder.exports) release(identity, holder.memory);
    }
    if (!holders_.empty()) sweep_.set_in(std::chrono::milliseconds{100});
  }

  NodeImpl& node_;
  RailSet& rails_;
  const bool peer_takes_lists_;
  std::uint64_t last_key_ = 0;
  Plan plan_;
  std::string refusal_;
  std::map<Identity, Export> exports_;
  /// These are found by a region's id.
  std::map<std::uint64_t, Holder> holders_;
  /// This keeps the memory of freed regions, by an allocation's key, until the peer has unmapped it.
  std::multimap<std::uint64_t, KeepAlive> forgetting_;
  RegionCache<Watched> watched_;
  Timer sweep_{node_.timers(), Callback<>::to<&IpcExports::sweep>(this)};
};

}  // namespace headrace::detail
