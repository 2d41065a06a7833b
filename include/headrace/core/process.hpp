#pragma once

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

// A process must have some state only once, however many of its modules (the executable and its shared
// libraries) hold a copy of these headers.
//
// A static variable cannot do that, because hidden visibility, a version script or RTLD_LOCAL gives each
// module its own. So no symbol is shared. Each module has a `ModuleSlot`, and an ELF note that tells where
// that slot is. The slot of the first module in the dynamic loader's list holds all the shared state. New
// modules go to the end of that list, and a module with a slot is never unloaded, so all agree on which is
// first. Once a module is loaded it takes no lock here, so neither a fork nor a `dlopen` can block it.
//
// Modules of different releases meet here. The note, `ModuleSlot` and `ProcessEntry` must never change.

/// Marks a function that runs when its module is loaded, before the module's static objects are made. It runs
/// once for each file of the module, so it must be idempotent.
#define HEADRACE_ON_LOAD [[gnu::constructor(101), gnu::visibility("hidden")]] inline

/// Emits the note by which other modules find `slot`, a hidden variable with a C name. `type` is its
/// `note_type`. The linker works out both distances, so they need no relocation. Their difference is the
/// slot's offset from the ELF header, which stays true when patchelf moves the note, as it does in Python
/// wheels.
// clang-format off
#define HEADRACE_EMIT_NOTE(type, slot)              \
  asm(".pushsection .note.headrace, \"a\", %note\n" \
      ".balign 4\n"                                 \
      ".4byte 9, 16, " #type "\n"                   \
      ".asciz \"headrace\"\n"                       \
      ".balign 4\n"                                 \
      ".hidden __ehdr_start\n"                      \
      ".8byte " #slot " - .\n"                      \
      ".8byte __ehdr_start - . + 8\n"               \
      ".popsection")
// clang-format on

namespace headrace::detail {

// Modules of one process may differ in their standard library, and in the layout of its containers and
// strings. Each piece of shared state says by one of these which modules can share it. They are not inline,
// since their values differ between modules.

constexpr std::uint64_t any_abi = 0;
#if defined(_LIBCPP_ABI_VERSION)
constexpr std::uint64_t library_abi = 0x200 + _LIBCPP_ABI_VERSION;
constexpr std::uint64_t container_abi = library_abi;
#elif defined(_GLIBCXX_DEBUG)
constexpr std::uint64_t library_abi = 0x100;
constexpr std::uint64_t container_abi = 0x120 + _GLIBCXX_USE_CXX11_ABI;
#else
constexpr std::uint64_t library_abi = 0x100;
constexpr std::uint64_t container_abi = 0x110 + _GLIBCXX_USE_CXX11_ABI;
#endif

/// Heads one piece of shared state. Modules share a piece if they agree on its key, its size and its ABI.
struct ProcessEntry {
  const char* key;
  std::size_t size;
  std::uint64_t abi;
  ProcessEntry* next;

  // A program's own `operator new` may not be ready while its module is being loaded. If GCC inlines only
  // one of these two, it warns of a mismatch.
  [[gnu::noinline]] static void* operator new(std::size_t bytes) {
    void* const memory = std::malloc(bytes);
    if (memory == nullptr) throw std::bad_alloc{};
    return memory;
  }
  [[gnu::noinline]] static void operator delete(void* memory) noexcept { std::free(memory); }
};

using ProcessEntries = std::atomic<ProcessEntry*>;

struct ModuleSlot {
  static constexpr unsigned note_type = 1;
  static constexpr std::uint64_t valid = 0x8d4c'61f3'b027'e59a;

  std::uint64_t signature = valid;
  /// Only the first module's list is used.
  ProcessEntries entries{nullptr};
};

// The names up to the matching pop belong to this module alone, whatever its flags.
#pragma GCC visibility push(hidden)

// The note refers to the slot by this name, unseen by the compiler.
extern "C" {
[[gnu::used]] inline constinit ModuleSlot headrace_module_slot;
}

/// Tells whether the module has readable memory for a slot at this address.
inline bool module_contains(const dl_phdr_info& module, std::uintptr_t address) noexcept {
  for (std::size_t index = 0; index < module.dlpi_phnum; ++index) {
    const auto& segment = module.dlpi_phdr[index];
    const std::uintptr_t start = module.dlpi_addr + segment.p_vaddr;
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_R) == 0) continue;
    if (address >= start && address + sizeof(ModuleSlot) <= start + segment.p_memsz) return true;
  }
  return false;
}

/// Returns the description in the module's headrace note of this type, or null if it has none.
inline const char* find_note(const dl_phdr_info& module, unsigned type) noexcept {
  constexpr char owner[] = "headrace";
  for (std::size_t index = 0; index < module.dlpi_phnum; ++index) {
    const auto& segment = module.dlpi_phdr[index];
    if (segment.p_type != PT_NOTE || !module_contains(module, module.dlpi_addr + segment.p_vaddr)) continue;
    const auto* const notes = reinterpret_cast<const char*>(module.dlpi_addr + segment.p_vaddr);
    const std::size_t padding = segment.p_align == 8 ? 7 : 3;
    for (std::size_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
      ElfW(Nhdr) header{};
      std::memcpy(&header, notes + at, sizeof header);
      const char* const name = notes + at + sizeof header;
      const std::size_t description = (at + sizeof header + header.n_namesz + padding) & ~padding;
      at = (description + header.n_descsz + padding) & ~padding;
      if (at <= segment.p_memsz && header.n_type == type && header.n_namesz == sizeof owner &&
          std::memcmp(name, owner, sizeof owner) == 0) {
        return notes + description;
      }
    }
  }
  return nullptr;
}

/// Returns null for a module that has no such slot. A `Slot` has the size of a `ModuleSlot`, and a signature
/// like it.
template <class Slot>
Slot* find_slot(const dl_phdr_info& module) noexcept {
  static_assert(sizeof(Slot) == sizeof(ModuleSlot));
  const char* const note = find_note(module, Slot::note_type);
  if (note == nullptr) return nullptr;
  std::uint64_t distances[2];
  std::memcpy(distances, note, sizeof distances);
  // The first segment that is loaded starts with the ELF header.
  const auto* segment = module.dlpi_phdr;
  while (segment->p_type != PT_LOAD) ++segment;
  const std::uintptr_t address = module.dlpi_addr + segment->p_vaddr + distances[0] - distances[1];
  if (!module_contains(module, address)) return nullptr;
  auto* const slot = reinterpret_cast<Slot*>(address);
  return slot->signature == Slot::valid ? slot : nullptr;
}

/// Returns the one list of the process's shared state.
inline ProcessEntries& process_entries() noexcept {
  static constinit std::atomic<ModuleSlot*> cached{nullptr};
  ModuleSlot* first = cached.load(std::memory_order_relaxed);
  if (first != nullptr) return first->entries;
  const auto visit = [](dl_phdr_info* module, std::size_t /*size*/, void* result) {
    auto* const slot = find_slot<ModuleSlot>(*module);
    *static_cast<ModuleSlot**>(result) = slot;
    return slot != nullptr ? 1 : 0;
  };
  ::dl_iterate_phdr(visit, static_cast<void*>(&first));
  // A linker script may have discarded the note.
  if (first == nullptr) first = &headrace_module_slot;
  cached.store(first, std::memory_order_relaxed);
  return first->entries;
}

/// Publishes this module's slot, and keeps the module loaded after `dlclose`. Its slot may hold the list, and
/// the shared state, buffers and errors that it has made point into its code.
HEADRACE_ON_LOAD void pin_module() noexcept {
  HEADRACE_EMIT_NOTE(1, headrace_module_slot);
  static constinit bool pinned = false;
  if (pinned) return;
  pinned = true;
  const auto visit = [](dl_phdr_info* module, std::size_t /*size*/, void* result) {
    if (!module_contains(*module, reinterpret_cast<std::uintptr_t>(&headrace_module_slot))) return 0;
    *static_cast<const char**>(result) = module->dlpi_name;
    return 1;
  };
  const char* file = "";
  ::dl_iterate_phdr(visit, static_cast<void*>(&file));
  // The executable has no name here, and needs no pinning.
  if (file[0] != '\0') ::dlopen(file, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  // The search takes a lock of the loader's, which a forked child may find taken, so it is done now.
  process_entries();
}

/// Returns the process's `T` that has this key, and makes it if there is none. Threads that race may each
/// make one, and all but one are destroyed unused, so the constructor must have no effect outside the object.
template <class T>
[[gnu::noinline]] T& find_or_make_shared(const char* key, std::uint64_t abi = container_abi) {
  struct Entry : ProcessEntry {
    T object;
  };
  static_assert(alignof(Entry) <= alignof(std::max_align_t));
  ProcessEntries& entries = process_entries();
  ProcessEntry* head = entries.load(std::memory_order_acquire);
  Entry* made = nullptr;
  for (;;) {
    for (ProcessEntry* entry = head; entry != nullptr; entry = entry->next) {
      if (entry->size != sizeof(T) || entry->abi != abi || std::strcmp(entry->key, key) != 0) continue;
      delete made;
      return static_cast<Entry*>(entry)->object;
    }
    if (made == nullptr) made = new Entry{{key, sizeof(T), abi, nullptr}, T()};
    made->next = head;
    if (entries.compare_exchange_strong(head, made, std::memory_order_acq_rel)) return made->object;
  }
}

/// Returns the process's only `T`, from any thread and at any time. It is never destroyed, since a static
/// node may outlive any other static. `T::process_key` is a name and a version, such as "Regions 1". Raise
/// the version whenever the layout or the meaning of `T` changes, so that other releases keep a `T` of their
/// own. `T::process_abi` is optional, and is `container_abi` by default.
template <class T>
T& process_wide() {
  static constinit std::atomic<T*> cached{nullptr};
  T* object = cached.load(std::memory_order_acquire);
  if (object == nullptr) [[unlikely]] {
    if constexpr (requires { T::process_abi; }) {
      object = &find_or_make_shared<T>(T::process_key, T::process_abi);
    } else {
      object = &find_or_make_shared<T>(T::process_key);
    }
    cached.store(object, std::memory_order_release);
  }
  return *object;
}

#pragma GCC visibility pop

/// A process-wide counter for paths that cannot afford `process_wide`. Each module reads a replica of its own
/// with a single load, and an increment goes to all the replicas. Any thread may use it.
class ReplicatedCounter {
 public:
  explicit constexpr ReplicatedCounter(const char* key) noexcept : key_{key} {}

  [[nodiscard]] unsigned load(std::memory_order order) const noexcept { return value_.load(order); }

  void increment() noexcept {
    attach();
    for (auto* replica = replicas().load(std::memory_order_acquire); replica != nullptr;
         replica = replica->next_) {
      replica->value_.fetch_add(1, std::memory_order_release);
    }
  }

  /// Joins the other replicas, and takes their value. Each module calls it from a HEADRACE_ON_LOAD function.
  /// The new replica may miss an increment that another thread makes meanwhile.
  void attach() noexcept {
    if (attached_.load(std::memory_order_relaxed)) return;
    const bool was_attached = attached_.exchange(true, std::memory_order_relaxed);
    if (was_attached) return;
    next_ = replicas().load(std::memory_order_acquire);
    do {
      if (next_ != nullptr) value_.store(next_->load(std::memory_order_relaxed), std::memory_order_relaxed);
    } while (!replicas().compare_exchange_weak(next_, this, std::memory_order_acq_rel));
  }

 private:
  [[nodiscard]] std::atomic<ReplicatedCounter*>& replicas() const {
    return find_or_make_shared<std::atomic<ReplicatedCounter*>>(key_, any_abi);
  }

  std::atomic<unsigned> value_{0};
  std::atomic<bool> attached_{false};
  const char* key_;
  ReplicatedCounter* next_ = nullptr;
};

}  // namespace headrace::detail
