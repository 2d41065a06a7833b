#pragma once

#include <utility>

namespace headrace::detail {

/// Binds a member function to its object, which must outlive the callback.
template <class... Arguments>
class Callback {
 public:
  template <auto Method, class Owner>
  static Callback to(Owner* owner) noexcept {
    return {owner, [](void* self, Arguments... arguments) {
              (static_cast<Owner*>(self)->*Method)(std::forward<Arguments>(arguments)...);
            }};
  }

  /// The call may destroy this callback.
  void operator()(Arguments... arguments) const { call_(owner_, std::forward<Arguments>(arguments)...); }

 private:
  Callback(void* owner, void (*call)(void*, Arguments...)) noexcept : owner_{owner}, call_{call} {}

  void* owner_;
  void (*call_)(void*, Arguments...);
};

}  // namespace headrace::detail
