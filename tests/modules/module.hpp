// This is what the host program and the modules know of each other. It includes none of the library, so
// that the host can be a program without headrace, as Python is.
#pragma once

#include <span>

namespace headrace {
class Buffer;
}

namespace modules {

// A module exports a function of this name, which returns its `Module`. It exports nothing else.
inline constexpr const char* entry_symbol = "test_module";

struct Calls;
struct Module;

// Loads the module that the command line names at this index, or finds it loaded. The case itself runs in
// module 0.
struct Loader {
  const Module& (*load)(int index);
  void (*close)(int index);
};

struct Case {
  const char* name;
  void (*run)(const Loader& loader);
};

struct Module {
  std::span<const Case> cases;
  const Calls* calls;
};

// This is null in a module without cuda.cpp.
[[gnu::weak, gnu::visibility("hidden")]] void register_with_cuda(const headrace::Buffer& pinned);

}  // namespace modules

// This is null in a host without the library.
extern "C" [[gnu::weak, gnu::visibility("default")]] const modules::Module* test_module();
