// Usage: host [--close-earliest] MODULE MODULE MODULE
// Runs each case of the first module in a process of its own. A MODULE is a shared object, or "-" for the one
// that is linked into this program. With --close-earliest, the last module is loaded before the first and
// then closed.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string_view>

#include "modules/module.hpp"
#include "support/expect.hpp"

namespace modules {
namespace {

constexpr int no_such_case = 2;

struct SharedObject {
  const char* path = nullptr;
  void* handle = nullptr;
};

std::array<SharedObject, 3> shared_objects;

const Module& load_module(int index) {
  SharedObject& object = shared_objects.at(static_cast<std::size_t>(index));
  if (std::string_view{object.path} == "-") return *test_module();
  if (object.handle == nullptr) object.handle = ::dlopen(object.path, RTLD_NOW | RTLD_LOCAL);
  if (object.handle == nullptr) throw std::runtime_error{::dlerror()};
  return *reinterpret_cast<decltype(&test_module)>(::dlsym(object.handle, entry_symbol))();
}

void close_module(int index) {
  SharedObject& object = shared_objects.at(static_cast<std::size_t>(index));
  EXPECT(::dlclose(object.handle) == 0);
  object.handle = nullptr;
}

int run_case(std::size_t index, bool close_earliest) {
  ::alarm(60);
  try {
    if (close_earliest) load_module(2);
    const Module& first = load_module(0);
    if (close_earliest) close_module(2);
    if (index == first.cases.size()) return no_such_case;
    std::printf("%s\n", first.cases[index].name);
    first.cases[index].run({&load_module, &close_module});
    return 0;
  } catch (const std::exception& error) {
    std::printf("  %s\n", error.what());
    return 1;
  }
}

}  // namespace
}  // namespace modules

int main(int count, char** arguments) {
  const bool close_earliest = count == 5 && std::string_view{arguments[1]} == "--close-earliest";
  if (count != 4 && !close_earliest) return 2;
  modules::shared_objects = {{{arguments[count - 3]}, {arguments[count - 2]}, {arguments[count - 1]}}};
  static_cast<void>(std::setvbuf(stdout, nullptr, _IONBF, 0));

  bool passed = true;
  // The bound ends the run when the modules cannot even be loaded.
  for (std::size_t index = 0; index < 32; ++index) {
    const pid_t child = ::fork();
    if (child == 0) ::_exit(modules::run_case(index, close_earliest));
    int status = -1;
    ::waitpid(child, &status, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) == modules::no_such_case) return passed && index > 0 ? 0 : 1;
    if (status == 0) continue;
    std::printf("  FAILED with wait status %d\n", status);
    passed = false;
  }
  return 1;
}
