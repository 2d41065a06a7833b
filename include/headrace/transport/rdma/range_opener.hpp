#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/records.hpp"
#include "headrace/transport/rdma/window_pool.hpp"

namespace headrace::detail::rdma {

/// Gives each range of a rail's outgoing chunks a key by which the peer can READ it. The key opens exactly
/// those bytes, until the range is closed, unless their region is open whole. Ranges are closed in the order
/// that they were opened.
class RangeOpener {
 public:
  /// Says how a piece is to be opened.
  struct Plan {
    enum class Method : std::uint8_t { whole_region, window, registration, read_only_registration, staging };

    Method method = Method::staging;
    /// The first two methods use this.
    ibv_mr* mr = nullptr;
  };

  struct Range {
    RemoteRange remote;
    /// The range lies in this lasting registration, unless it has one of its own.
    ibv_mr* mr = nullptr;
    /// The caller binds this, and invalidates it before it closes the range.
    ibv_mw* window = nullptr;
    bool staged = false;
    bool continues_previous = false;
  };

  /// It may throw.
  RangeOpener(ProtectionDomain& domain, Lending lending)
      : domain_{domain},
        lending_{lending},
        staging_{lending == Lending::ranges ? StagingRing<Mr>{nullptr} : domain.create_staging()},
        windows_{domain, lending == Lending::windows ? max_loans + 1 : 0} {}

  /// Without such a domain, read-only memory that would need a window is staged.
  void set_read_only_domain(const ProtectionDomain* domain) noexcept { read_only_domain_ = domain; }

  [[nodiscard]] const StagingRing<Mr>& staging() const noexcept { return staging_; }

  /// It may register the piece's region, and may throw.
  Plan plan(const Piece& source) {
    const Region* const region = source.region();
    if (source.device() != nullptr) {
      if (ibv_mr* const opened = domain_.find_opened(*region)) return {Method::whole_region, opened};
    }
    if (region != nullptr && lending_ == Lending::ranges) return {Method::registration};
    if (ibv_mr* const mr = domain_.find_mr(source, staging_.reason)) return plan_within(mr);
    const bool read_only = region != nullptr && read_only_domain_ != nullptr && domain_.is_read_only(*region);
    return {read_only ? Method::read_only_registration : Method::staging};
  }

  /// Opens a prefix of the bytes, or gives nothing if that must wait until a range is closed. If the bytes
  /// continue `previous`, which is the newest range and is not bound yet, the result is marked, and the
  /// caller adds it to that. It may throw.
  std::optional<Range> open(const Plan& plan, Bytes bytes, const Range* previous) {
    if (plan.mr != nullptr) return open_within(plan, bytes, previous);
    if (plan.method != Method::staging) {
      const ProtectionDomain& domain = plan.method == Method::registration ? domain_ : *read_only_domain_;
      if (const auto range = register_range(domain, bytes)) return range;
      // Each range that is closed frees some of the memlock limit.
      if (open_ranges_ != 0) return std::nullopt;
    }
    return stage(bytes, previous);
  }

  /// Closes the oldest range.
  void close(const Range& range) {
    if (range.window != nullptr) windows_.give_back(range.window, range.remote.key);
    if (range.mr == nullptr) registrations_.erase(registrations_.begin());
    if (range.staged) staging_.free_oldest(range.remote.length);
    --open_ranges_;
  }

  /// A queue pair cannot be destroyed while windows are bound to it, so this must come first.
  void close_all() noexcept {
    windows_.clear();
    registrations_.clear();
  }

 private:
  using Method = Plan::Method;

  static RemoteRange remote_range(Bytes bytes, std::uint32_t key) noexcept {
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), key, static_cast<std::uint32_t>(bytes.size())};
  }

  [[nodiscard]] Plan plan_within(ibv_mr* mr) const noexcept {
    return {lending_ == Lending::windows ? Method::window : Method::whole_region, mr};
  }

  std::optional<Range> open_within(const Plan& plan, Bytes bytes, const Range* previous) {
    Range range{remote_range(bytes, plan.mr->rkey), plan.mr};
    range.continues_previous = previous != nullptr && previous->mr == plan.mr &&
                               previous->remote.address + previous->remote.length == range.remote.address;
    if (range.continues_previous) return range;
    if (plan.method == Method::window) {
      range.window = windows_.take();
      if (range.window == nullptr) return std::nullopt;
      range.remote.key = ::ibv_inc_rkey(range.window->rkey);
    }
    ++open_ranges_;
    return range;
  }

  std::optional<Range> register_range(const ProtectionDomain& domain, Bytes bytes) {
    try {
      registrations_.push_back(domain.register_memory(bytes, remote_read));
    } catch (const Error& error) {
      staging_.reason = error.what();
      return std::nullopt;
    }
    ++open_ranges_;
    return Range{remote_range(bytes, registrations_.back()->rkey)};
  }

  std::optional<Range> stage(Bytes source, const Range* previous) {
    const Bytes space = staging_.allocate(source.size());
    if (space.empty()) return std::nullopt;
    std::optional<Range> range = lending_ == Lending::ranges
                                     ? register_staged(space)
                                     : open_within(plan_within(staging_.mr().get()), space, previous);
    const std::size_t taken = range ? range->remote.length : 0;
    staging_.free_newest(space.size() - taken);
    if (!range) return std::nullopt;
    copy_bytes(space.data(), source.data(), taken);
    range->staged = true;
    return range;
  }

  /// Shortens the range until it fits the memlock limit, unless an earlier one will soon make room.
  std::optional<Range> register_staged(Bytes space) {
    for (;; space = space.first(space.size() / 2)) {
      const std::optional<Range> range = register_range(domain_, space);
      if (range || open_ranges_ != 0) return range;
      if (space.size() <= 2 * kib) throw Error{Errc::memlock_limit, staging_.reason};
    }
  }

  ProtectionDomain& domain_;
  const ProtectionDomain* read_only_domain_ = nullptr;
  Lending lending_;
  StagingRing<Mr> staging_;
  WindowPool windows_;
  /// These belong to the open ranges that have no `mr`. A deque would keep allocating as they come and go.
  std::vector<Mr> registrations_;
  std::size_t open_ranges_ = 0;
};

}  // namespace headrace::detail::rdma
