#pragma once

#include <string>

#include "support/expect.hpp"
#include "verbs/control.hpp"

namespace test {

// While it lives, this process has only software NICs of this description. It throws on other devices, so its
// tests are tagged [soft].
class SoftNics {
 public:
  explicit SoftNics(const std::string& description) {
    EXPECT(control_ != nullptr);
    control_->use_nics(description);
  }
  SoftNics(const SoftNics&) = delete;
  SoftNics& operator=(const SoftNics&) = delete;
  ~SoftNics() { control_->use_nics(""); }

  soft_verbs::Control* operator->() const { return control_; }

 private:
  soft_verbs::Control* control_ = soft_verbs::control();
};

}  // namespace test
