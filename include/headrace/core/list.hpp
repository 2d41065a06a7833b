#pragma once

#include "headrace/core/assert.hpp"

namespace headrace::detail {

/// Lets a `T` that derives from it sit in one `List<T, Role>`. It leaves the list when destroyed.
/// Without `may_alias`, GCC 12 at -O2 folds the `unlink` of different roles into one function, keeps one
/// role's aliasing facts for it, and can turn a loop over a list into an endless one.
template <class Role = void>
class [[gnu::may_alias]] Hook {
 public:
  Hook() = default;
  Hook(const Hook&) = delete;
  Hook& operator=(const Hook&) = delete;
  ~Hook() { unlink(); }

  [[nodiscard]] bool linked() const noexcept { return next_ != this; }

  void unlink() noexcept {
    Hook* const prev = prev_;
    Hook* const next = next_;
    HEADRACE_ASSERT(prev->next_ == this && next->prev_ == this, "a hook's neighbours point back to it");
    prev->next_ = next;
    next->prev_ = prev;
    next_ = this;
    prev_ = this;
  }

 private:
  template <class, class>
  friend class List;

  Hook* prev_ = this;
  Hook* next_ = this;
};

/// This list is intrusive, so it neither owns nor allocates.
template <class T, class Role = void>
class List {
 public:
  [[nodiscard]] bool empty() const noexcept { return !root_.linked(); }
  [[nodiscard]] T* front() const noexcept { return item(root_.next_); }
  [[nodiscard]] T* back() const noexcept { return item(root_.prev_); }
  [[nodiscard]] T* next(const Hook<Role>& of) const noexcept { return item(of.next_); }
  [[nodiscard]] T* previous(const Hook<Role>& of) const noexcept { return item(of.prev_); }

  void push_back(Hook<Role>& added) noexcept { insert_before(root_, added); }
  void push_front(Hook<Role>& added) noexcept { insert_before(*root_.next_, added); }

  static void insert_before(Hook<Role>& place, Hook<Role>& added) noexcept {
    HEADRACE_ASSERT(!added.linked(), "a hook is in at most one list");
    Hook<Role>* const prev = place.prev_;
    added.next_ = &place;
    added.prev_ = prev;
    prev->next_ = &added;
    place.prev_ = &added;
  }

  T* pop_front() noexcept {
    T* const first = front();
    if (first != nullptr) root_.next_->unlink();
    return first;
  }

  /// `visit` may unlink or destroy the item that it is given, and no other.
  template <class Visit>
  void for_each(Visit visit) const {
    for (T* at = front(); at != nullptr;) {
      T* const following = next(*at);
      visit(*at);
      at = following;
    }
  }

 private:
  T* item(Hook<Role>* hook) const noexcept { return hook == &root_ ? nullptr : static_cast<T*>(hook); }

  Hook<Role> root_;
};

}  // namespace headrace::detail
