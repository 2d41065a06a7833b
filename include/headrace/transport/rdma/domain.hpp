#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "headrace/memory/block.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// A protection domain, and the regions registered in it: each once, at its first use. These
/// registrations give a peer nothing to read.
class Domain {
 public:
  /// `access` is what its registrations need besides local writes.
  Domain(ibv_context* context, unsigned access)
      : pd_{::ibv_alloc_pd(context)}, access_{access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING} {
    if (!pd_) throw system_failure("cannot allocate a protection domain");
  }

  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }

  /// Throws. A device that lacks relaxed ordering ignores the flag.
  [[nodiscard]] Mr register_memory(Bytes bytes, unsigned access) const {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    Mr mr{::ibv_reg_mr_iova2(pd(), bytes.data(), bytes.size(), address, access)};
    if (!mr) throw pinning_failure("cannot register for RDMA", pages_of(bytes).size());
    return mr;
  }

  [[nodiscard]] Mr register_memory(Bytes bytes) const { return register_memory(bytes, access_); }

  /// The registration that covers the piece. If there is none, `why_not` is set.
  ibv_mr* find(const Piece& piece, std::string& why_not) {
    Region* const region = piece.region();
    if (region == nullptr) {
      why_not = "it is a raw span; use a node's Buffer, or adopt it";
      return nullptr;
    }
    const Registration* known = registrations_.find(*region);
    if (known == nullptr) known = &add(*region);
    if (!known->mr) why_not = known->failure;
    return known->mr.get();
  }

 private:
  struct Registration {
    Mr mr;
    std::string failure;
  };

  Registration& add(Region& region) {
    registrations_.sweep();
    auto registration = std::make_unique<Registration>();
    try {
      registration->mr = register_memory(region.bytes());
    } catch (const Error& error) {
      registration->failure = error.what();
    }
    return registrations_.insert(region, std::move(registration));
  }

  Pd pd_;
  unsigned access_;
  RegionCache<Registration> registrations_;
};

/// Registered memory of the library's own.
struct OwnMemory {
  OwnMemory(const Domain& domain, std::size_t size)
      : mapping{Mapping::anonymous(round_up(size, page_size()))},
        mr{domain.register_memory(mapping.bytes())} {}

  Mapping mapping;
  Mr mr;
};

}  // namespace headrace::detail::rdma
