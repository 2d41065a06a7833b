// Protection domains, regions and windows.
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>

#include "verbs/library/objects.hpp"

#ifdef SOFT_VERBS_HAS_GPU
#include "cuda/driver/control.hpp"
#endif

namespace soft_verbs {
namespace {

// It comes from malloc, as a provider's does, since some tests count the program's calls of operator new.
struct Region : ibv_mr {
  static void* operator new(std::size_t size) noexcept { return std::malloc(size); }
  static void operator delete(void* region) noexcept { std::free(region); }

  std::size_t pinned_bytes = 0;
};

const auto page_size = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));

// Gives where DMA to a range of the stand-in GPU's memory goes, or null for any other memory.
void* gpu_alias([[maybe_unused]] std::uint64_t address, [[maybe_unused]] std::size_t size) {
#ifdef SOFT_VERBS_HAS_GPU
  if (void* const driver = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    void* const symbol = ::dlsym(driver, stand_in::control_symbol);
    ::dlclose(driver);
    if (symbol != nullptr) return reinterpret_cast<stand_in::Control* (*)()>(symbol)()->alias(address, size);
  }
#endif
  return nullptr;
}

void* dma_buf_alias([[maybe_unused]] int fd, [[maybe_unused]] std::uint64_t offset,
                    [[maybe_unused]] std::size_t size) {
#ifdef SOFT_VERBS_HAS_GPU
  stand_in::DmaBuf contents;
  if (::pread(fd, &contents, sizeof contents, 0) == sizeof contents && offset <= contents.size &&
      size <= contents.size - offset) {
    return gpu_alias(contents.address + offset, size);
  }
#endif
  return nullptr;
}

std::pair<uid_t, rlim_t> user_and_memlock_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return {::geteuid(), limit.rlim_cur};
}

const std::pair<uid_t, rlim_t> at_start = user_and_memlock_limit();

// Nothing is really pinned, so the limit counts only once a test has changed it, or has given up root.
bool may_pin(std::size_t total) {
  const auto now = user_and_memlock_limit();
  return now == at_start || now.first == 0 || total <= now.second;
}

// Faults the pages in as pinning does. Linux needs writable pages for any access that could lead to a write.
bool populate(std::uintptr_t first_page, std::size_t size, unsigned access) {
  constexpr unsigned writing = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND;
  const int advice = (access & writing) != 0 ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  const bool known_to_kernel = ::madvise(nullptr, 0, advice) == 0;
  return !known_to_kernel || ::madvise(reinterpret_cast<void*>(first_page), size, advice) == 0;
}

ibv_mr* register_memory(ibv_pd* pd, void* start, std::size_t size, std::uint64_t iova, unsigned access) {
  Connection& commands = context_of(pd->context).commands;
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) return failure(EOPNOTSUPP);
  if ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0)
    return failure(commands.break_rule(EINVAL, "ibv_reg_mr: remote writes need local writes"));
  if (size == 0 || address % page_size != iova % page_size)
    return failure(
        commands.break_rule(EINVAL, "ibv_reg_mr: it is empty, or its iova has another page offset"));
  const std::uintptr_t first_page = address / page_size * page_size;
  const std::size_t pinned = (address + size - first_page + page_size - 1) / page_size * page_size;

  Process& process = this_process();
  const std::lock_guard lock{process.mutex};
  if (!may_pin(process.counters.pinned_bytes + pinned)) return failure(ENOMEM);
  if (!populate(first_page, pinned, access)) return failure(EFAULT);
  const Reply reply = commands.call(command::Register{pd->handle, address, iova, size, access});
  if (reply.error != 0) return failure(reply.error);
  ++process.counters.registrations;
  process.counters.pinned_bytes += pinned;
  return new Region{{pd->context, pd, start, size, handle_of_key(reply.value), reply.value, reply.value},
                    pinned};
}

}  // namespace

ibv_mw* allocate_window(ibv_pd* pd, ibv_mw_type type) {
  if (type != IBV_MW_TYPE_2) return failure(EOPNOTSUPP);
  const Reply reply = context_of(pd->context).commands.call(command::AllocateWindow{pd->handle});
  if (reply.error != 0) return failure(reply.error);
  return new ibv_mw{pd->context, pd, reply.value, handle_of_key(reply.value), type};
}

int free_window(ibv_mw* window) {
  const int error = context_of(window->context).commands.call(command::Destroy{window->handle}).error;
  if (error == 0) delete window;
  return error;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libibverbs declares these

SOFT_VERBS_EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) {
  const Reply reply = context_of(context).commands.call(command::AllocateDomain{});
  return reply.error == 0 ? new ibv_pd{context, reply.value} : failure(reply.error);
}

SOFT_VERBS_EXPORT int ibv_dealloc_pd(ibv_pd* pd) {
  const int error = context_of(pd->context).commands.call(command::Destroy{pd->handle}).error;
  if (error == 0) delete pd;
  return error;
}

SOFT_VERBS_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, std::size_t size, std::uint64_t iova,
                                           unsigned access) {
  void* const alias = gpu_alias(reinterpret_cast<std::uintptr_t>(start), size);
  return register_memory(pd, alias != nullptr ? alias : start, size, iova, access);
}

// The brackets keep the macros of verbs.h out.
SOFT_VERBS_EXPORT ibv_mr*(ibv_reg_mr_iova)(ibv_pd* pd, void* start, std::size_t size, std::uint64_t iova,
                                           int access) {
  return ibv_reg_mr_iova2(pd, start, size, iova, static_cast<unsigned>(access));
}

SOFT_VERBS_EXPORT ibv_mr*(ibv_reg_mr)(ibv_pd* pd, void* start, std::size_t size, int access) {
  return ibv_reg_mr_iova2(pd, start, size, reinterpret_cast<std::uintptr_t>(start),
                          static_cast<unsigned>(access));
}

SOFT_VERBS_EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t size,
                                            std::uint64_t iova, int fd, int access) {
  void* const alias = dma_buf_alias(fd, offset, size);
  if (alias == nullptr || (access & IBV_ACCESS_MW_BIND) != 0) return failure(EINVAL);
  return register_memory(pd, alias, size, iova, static_cast<unsigned>(access));
}

SOFT_VERBS_EXPORT int ibv_dereg_mr(ibv_mr* mr) {
  if (const int error = context_of(mr->context).commands.call(command::Destroy{mr->handle}).error)
    return error;
  auto* const region = static_cast<Region*>(mr);
  Process& process = this_process();
  const std::lock_guard lock{process.mutex};
  ++process.counters.deregistrations;
  process.counters.pinned_bytes -= region->pinned_bytes;
  delete region;
  return 0;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace soft_verbs
