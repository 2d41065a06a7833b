// Every module is linked from this file. A case runs in one module, and uses another through that one's
// `Calls`.
#include "modules/module.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "headrace/headrace.hpp"
#include "headrace/memory/pinning.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/transport/shm.hpp"
#include "support/expect.hpp"
#ifdef HEADRACE_TEST_CUDA
#include "cuda/driver/control.hpp"
#endif

namespace modules {

namespace hr = headrace;
using hr::detail::kib;
using namespace std::chrono_literals;

// Each of these runs a module's own copy of the library.
struct Calls {
  hr::Buffer (*allocate)(hr::AnyNode& node, std::size_t size, hr::Memory memory);
  hr::Buffer (*adopt)(hr::AnyNode& node, std::span<std::byte> bytes, hr::Memory memory);
  bool (*equals)(std::error_code code, hr::Errc expected);
  void (*close)(hr::detail::Fd& descriptor);
  std::uint64_t (*caches_to_sweep)();
  void (*register_with_cuda)(const hr::Buffer& pinned);
  // The module makes this code while its statics are being initialised.
  std::error_code early_code;
};

namespace {

const Calls own_calls{
    [](hr::AnyNode& node, std::size_t size, hr::Memory memory) { return node.allocate(size, memory); },
    [](hr::AnyNode& node, std::span<std::byte> bytes, hr::Memory memory) {
      return node.adopt(bytes, memory);
    },
    [](std::error_code code, hr::Errc expected) { return code == expected; },
    [](hr::detail::Fd& descriptor) { descriptor.reset(); },
    []() -> std::uint64_t { return hr::detail::caches_to_sweep.load(std::memory_order_acquire); },
    &register_with_cuda,
    hr::Errc::closed,
};

// Shm sends a buffer of this size by its region's id.
constexpr std::size_t mapped_size = 256 * kib;

hr::detail::Region& region_of(const hr::Buffer& buffer) {
  return *hr::detail::Internals::of(buffer).get()->region;
}

template <class Call>
std::error_code code_thrown_by(Call call) {
  try {
    call();
  } catch (const hr::Error& error) {
    return error.code();
  }
  return {};
}

template <class Body>
void expect_in_child(Body body) {
  const pid_t child = test::checked(::fork(), "fork");
  if (child == 0) {
    try {
      body();
    } catch (const std::exception& error) {
      std::printf("  in the child: %s\n", error.what());
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT(status == 0);
}

void bytes_arrive(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::Node<hr::Shm> sender;
  hr::Node<hr::Shm> receiver;
  std::vector<hr::Buffer> sources;
  for (int index = 0; index < 8; ++index) {
    const Calls& calls = index % 2 == 0 ? own_calls : other;
    sources.push_back(calls.allocate(sender, mapped_size, hr::Memory::host));
    std::ranges::fill(sources.back().bytes(), static_cast<std::byte>(index + 1));
  }
  hr::Listener listener = receiver.listen("127.0.0.1:0");
  hr::Channel out = sender.connect(listener.address());
  std::optional<hr::Channel> in;
  while (!in) {
    sender.poll();
    in = listener.try_accept();
  }
  hr::Buffer destination = receiver.allocate(mapped_size);
  for (const hr::Buffer& source : sources) {
    hr::Request receive = in->recv(hr::Tag{1}, destination);
    hr::Request send = out.send(hr::Tag{1}, source);
    while (!receive.test()) sender.poll();
    while (!send.test()) receiver.poll();
    EXPECT_OK(receive.wait());
    EXPECT(std::ranges::equal(destination.bytes(), source.bytes()));
  }
}

void ids_differ(const Loader& loader) {
  constexpr std::size_t each = 200;
  const auto allocate_many = [](const Calls* calls, std::vector<std::uint64_t>* ids) {
    hr::Node<hr::Shm> node;
    while (ids->size() < each) ids->push_back(region_of(calls->allocate(node, 0, hr::Memory::host)).id());
  };
  std::vector<std::uint64_t> ours;
  std::vector<std::uint64_t> theirs;
  std::thread thread{allocate_many, loader.load(1).calls, &theirs};
  allocate_many(&own_calls, &ours);
  thread.join();
  std::set<std::uint64_t> all{ours.begin(), ours.end()};
  all.insert(theirs.begin(), theirs.end());
  EXPECT(all.size() == 2 * each);
  // They come from one counter, and lie beyond the reach of a release that counts from 1.
  EXPECT(*all.rbegin() - *all.begin() == 2 * each - 1);
  EXPECT(*all.begin() >> 63 == 1);
}

void memfd_budget_is_shared(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  constexpr rlimit limit{128, 128};
  test::checked(::setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
  hr::Node<hr::Shm> node;
  std::vector<hr::Buffer> buffers;
  while (buffers.size() < limit.rlim_cur / 4) buffers.push_back(node.allocate(mapped_size));
  EXPECT(!region_of(other.allocate(node, mapped_size, hr::Memory::host)).shared());
  buffers.pop_back();
  EXPECT(region_of(other.allocate(node, mapped_size, hr::Memory::host)).shared());
}

void codes_are_equal(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  EXPECT(other.equals(hr::Errc::timed_out, hr::Errc::timed_out));
  EXPECT(!other.equals(hr::Errc::timed_out, hr::Errc::closed));
  EXPECT(other.early_code == hr::Errc::closed);
  EXPECT(make_error_code(hr::Errc::timed_out) == std::errc::timed_out);
  EXPECT(make_error_code(hr::Errc::closed) != std::errc::timed_out);
}

void errors_are_caught(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::AnyNode empty;
  EXPECT_CODE(code_thrown_by([&] { other.allocate(empty, 1, hr::Memory::host); }), hr::Errc::invalid_handle);
}

void inherited_node_is_inert(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::Node<hr::Shm> node;
  expect_in_child([&] {
    EXPECT_CODE(code_thrown_by([&] { other.allocate(node, 1, hr::Memory::host); }), hr::Errc::forked);
  });
}

void module_loaded_after_fork(const Loader& loader) {
  hr::Node<hr::Shm> inherited;
  expect_in_child([&] {
    hr::Node<hr::Shm> node;
    const Calls& other = *loader.load(1).calls;
    EXPECT(other.allocate(node, 1, hr::Memory::host).size() == 1);
    EXPECT_CODE(code_thrown_by([&] { other.allocate(inherited, 1, hr::Memory::host); }), hr::Errc::forked);
  });
}

void closed_descriptor_is_forgotten(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  const auto open_null = [] { return ::open("/dev/null", O_RDONLY); };
  const auto kept = hr::detail::Fd::open(open_null);
  auto closed = hr::detail::Fd::open(open_null);
  const int number = closed.get();
  other.close(closed);
  EXPECT(open_null() == number);
  expect_in_child([&] {
    EXPECT(::fcntl(number, F_GETFD) >= 0);
    EXPECT(::fcntl(kept.get(), F_GETFD) < 0);
  });
}

void page_locks_are_counted_together(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::Node<hr::Shm> node;
  hr::Buffer page = node.allocate(128);
  const auto locked = [] { return hr::detail::process_bytes("VmLck:"); };
  hr::Buffer ours = node.adopt(page.bytes().first(64), hr::Memory::pinned);
  static_cast<void>(other.adopt(node, page.bytes().last(64), hr::Memory::pinned));
  EXPECT(locked() == hr::detail::page_size());
  ours = {};
  EXPECT(locked() == 0);
}

void released_region_is_noticed(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::Node<hr::Shm> node;
  hr::Buffer buffer = node.allocate(1);
  hr::detail::RegionCache<int> cache;
  cache.insert(region_of(buffer), std::make_unique<int>());
  const std::uint64_t before = other.caches_to_sweep();
  buffer = {};
  EXPECT(other.caches_to_sweep() == before + 1);
}

void objects_outlive_dlclose(const Loader& loader) {
  const Calls& other = *loader.load(1).calls;
  hr::Node<hr::Shm> node;
  hr::Buffer buffer = other.allocate(node, mapped_size, hr::Memory::host);
  const std::error_code code = other.early_code;
  loader.close(1);
  buffer = {};
  EXPECT(code == hr::Errc::closed);
  EXPECT(code.message() == "the channel is closed");
}

#ifdef HEADRACE_TEST_CUDA

void cuda_works_everywhere(const Loader& loader) {
  EXPECT(own_calls.register_with_cuda == nullptr);
  hr::Node<hr::Shm> node;
  const hr::Buffer pinned_before = node.allocate(4 * kib, hr::Memory::pinned);
  const Calls& with_cuda = *loader.load(1).calls;
  const hr::Buffer on_device = node.allocate(kib, hr::Memory::cuda());
  EXPECT(on_device.device_data() != nullptr);

  with_cuda.register_with_cuda(pinned_before);
  void* const control = ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), stand_in::control_symbol);
  EXPECT(control != nullptr);
  EXPECT(reinterpret_cast<stand_in::Control* (*)()>(control)()->counters.registered_bytes == 4 * kib);
}

void cuda_has_one_state(const Loader& loader) {
  hr::Node<hr::Shm> node;
  const hr::Buffer first = loader.load(1).calls->allocate(node, kib, hr::Memory::cuda());
  const Calls& third = *loader.load(2).calls;
  EXPECT(region_of(third.allocate(node, kib, hr::Memory::cuda())).device() == region_of(first).device());
}

#endif

constexpr std::array all_cases{
    Case{"Shm delivers the bytes of buffers from two modules", &bytes_arrive},
    Case{"region ids differ when two modules make their first regions at once", &ids_differ},
    Case{"the modules' buffers together hold a quarter of the descriptors", &memfd_budget_is_shared},
    Case{"error codes are equal across modules", &codes_are_equal},
    Case{"an Error from one module is caught in another", &errors_are_caught},
    Case{"a node that was inherited through fork is inert in every module", &inherited_node_is_inert},
    Case{"a module that is loaded after a fork knows of that fork", &module_loaded_after_fork},
    Case{"a child keeps a descriptor whose number another module gave up", &closed_descriptor_is_forgotten},
    Case{"a page stays locked until no module needs it", &page_locks_are_counted_together},
    Case{"every module notices that a cached region was released", &released_region_is_noticed},
    Case{"a buffer and a code outlive dlclose of their module", &objects_outlive_dlclose},
#ifdef HEADRACE_TEST_CUDA
    Case{"CUDA works in a module without cuda.hpp, also for memory pinned earlier", &cuda_works_everywhere},
    Case{"two modules with cuda.hpp share their devices", &cuda_has_one_state},
#endif
};

}  // namespace
}  // namespace modules

const modules::Module* test_module() {
  static const modules::Module module{modules::all_cases, &modules::own_calls};
  return &module;
}
